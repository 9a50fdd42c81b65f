"""What every training that we save shares, whichever library runs it."""
