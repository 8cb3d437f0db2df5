"""Everything around an algorithm: experiment files, grids, devices, logs and checkpoints."""
