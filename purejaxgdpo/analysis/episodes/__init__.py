"""One episode as a table, and as a page."""
