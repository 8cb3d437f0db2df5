"""Measuring a front, and choosing a point on it."""
