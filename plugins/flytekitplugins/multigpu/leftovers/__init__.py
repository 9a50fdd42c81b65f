"""Keeps the files of a failed round from changing the result of the next. docs/restarts.md gives the rules."""
