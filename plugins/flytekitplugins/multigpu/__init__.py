"""Multi-GPU Flyte tasks that start fast, survive faults, and say what went wrong."""
