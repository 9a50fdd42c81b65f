"""A pod's part: progress, evidence of work, and stacks."""
