"""What Kubernetes does: containers, pods and their network. Nothing here knows of Flyte."""
