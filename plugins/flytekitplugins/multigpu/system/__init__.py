"""Processes, pipes, logs, memory, disks and the network of the machine that a pod runs on."""
