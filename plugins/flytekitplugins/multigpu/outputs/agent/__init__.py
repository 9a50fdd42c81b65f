"""A pod's part, and the process that stores its files."""
