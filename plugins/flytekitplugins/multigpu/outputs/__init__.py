"""The files and directories that a task returns: stored once every rank has returned, with what every pod wrote."""
