"""What happened in an attempt: its record, and the ways of showing it."""
