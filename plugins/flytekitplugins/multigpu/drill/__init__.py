"""Rehearses a fault on the user's own task, as a local run."""
