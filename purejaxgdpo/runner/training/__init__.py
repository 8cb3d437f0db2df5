"""Training a plan's runs: devices, waves, memory and signals."""
