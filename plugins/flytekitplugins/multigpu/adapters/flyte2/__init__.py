"""The Workload of Flyte 2's SDK, `flyte`."""
