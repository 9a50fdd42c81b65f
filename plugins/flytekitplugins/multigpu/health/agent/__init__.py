"""A pod's part: running its checks, and probing other pods."""
