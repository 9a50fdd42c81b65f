"""Variables that torch and NumPy read as they are imported, which a forked rank would set too late."""
