"""A rank's part: noting what it does with files."""
