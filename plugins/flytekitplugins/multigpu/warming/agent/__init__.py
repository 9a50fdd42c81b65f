"""A pod's part: what to load, and when."""
