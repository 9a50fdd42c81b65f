"""A pod's part, and the process that uploads for it."""
