"""Which variables they are."""
