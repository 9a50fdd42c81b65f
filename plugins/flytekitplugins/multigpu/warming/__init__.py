"""Loading ahead of a round the installed libraries that its ranks will import."""
