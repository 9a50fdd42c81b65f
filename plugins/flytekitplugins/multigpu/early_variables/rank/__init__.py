"""A rank's part: noticing those that the source does not show."""
