"""Health checks of a pod, and of the links between pods."""
