"""Which pods are fit for the next round. No I/O."""
