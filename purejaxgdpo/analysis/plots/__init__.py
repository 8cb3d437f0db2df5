"""Charts. Each is described once, as data, and then drawn for a file by matplotlib or for a page as SVG."""
