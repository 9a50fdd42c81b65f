"""What happened in an attempt."""
