"""A rank's part: its return value."""
