"""Where a sweep's metrics go: tables, TensorBoard, Weights & Biases and the progress bar."""
