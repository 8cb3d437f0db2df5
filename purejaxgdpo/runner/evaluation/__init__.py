"""Using saved policies. One player serves evaluation, fronts, robustness and films."""
