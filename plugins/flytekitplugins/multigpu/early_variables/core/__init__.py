"""Which variables they are, and finding them in the task's source."""
