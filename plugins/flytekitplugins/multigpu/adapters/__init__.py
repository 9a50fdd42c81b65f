"""What the core needs of a workflow engine and of a cluster, for each one that is supported."""
