"""One file per method. Each is complete by itself: copy one, edit it, and train the copy."""
