"""What serves the calls of the user's code."""
