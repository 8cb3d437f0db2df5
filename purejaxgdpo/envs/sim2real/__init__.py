"""What makes a simulation more like a real robot: noise, delays, pushes and other masses."""
