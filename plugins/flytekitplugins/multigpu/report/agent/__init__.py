"""A pod's part. Nothing here can fail a job."""
