"""Making sense of run folders and environments: statistics, plots, reports, videos and export."""
