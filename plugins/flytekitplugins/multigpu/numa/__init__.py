"""Keeping each rank on the CPUs near its GPU."""
