"""What is noted of files, and the lead's rules."""
