"""A rank's part: recording its imports, and noticing a loaded library that no longer fits."""
