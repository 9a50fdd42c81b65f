"""What the adapters of Flyte 1 and Flyte 2 have in common. Nothing here imports either SDK."""
