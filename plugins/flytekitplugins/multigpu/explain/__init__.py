"""What a task becomes on a cluster, worked out without one. Needs neither torch nor Linux, and builds no image."""
