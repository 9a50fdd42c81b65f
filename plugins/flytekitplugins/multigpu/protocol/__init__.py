"""What processes and pods say to each other, and the values that their messages carry."""
