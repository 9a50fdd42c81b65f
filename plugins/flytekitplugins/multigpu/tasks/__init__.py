"""Task configs and how they are serialized: the only part that registration needs."""
