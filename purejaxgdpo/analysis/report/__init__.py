"""One page or PDF about run folders."""
