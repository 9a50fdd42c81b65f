"""A pod's part: finding leftovers, and setting them aside."""
