"""A pod's part: finding them in the task's source."""
