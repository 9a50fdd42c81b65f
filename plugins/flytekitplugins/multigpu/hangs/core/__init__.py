"""What pods report, what follows from it, and how that is put into words. No I/O."""
