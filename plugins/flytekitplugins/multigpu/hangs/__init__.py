"""Telling a hang from slow work, and naming the rank that is to blame."""
