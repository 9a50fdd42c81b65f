"""The blob store. The agent imports this package, so nothing here may import flytekit or fsspec at module level."""
