"""Brax, gymnax and Playground under our protocol."""
