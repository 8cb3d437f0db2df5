"""What an environment's physics runs on: JAX, a kernel, or MuJoCo Warp."""
