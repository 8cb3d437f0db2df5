"""Playing many environments: endless batches for training, and whole episodes."""
