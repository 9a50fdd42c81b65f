"""Flyte 1: flytekit's entry point, its types, and the files from which Flyte reads a task's result."""
