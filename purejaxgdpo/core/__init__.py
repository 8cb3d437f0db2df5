"""Pure building blocks that have one right answer. They take arrays; the method lives in the algorithm files."""
