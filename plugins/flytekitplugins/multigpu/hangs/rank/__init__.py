"""Lets the agent see a rank's progress, and keeps the libraries' own limits out of its way."""
