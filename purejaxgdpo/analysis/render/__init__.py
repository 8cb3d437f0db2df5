"""Films of an episode."""
