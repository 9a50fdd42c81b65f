"""The agent: the first process of every pod. It imports neither torch nor flytekit."""
