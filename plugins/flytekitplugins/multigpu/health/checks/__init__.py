"""Health checks, one in each file. They run in child processes: the agent imports only `catalogue` and `base`."""
