PUSH = 0.1  # Speed gained in a step at action 1.
