"""The report's record, and the ways of showing it."""
