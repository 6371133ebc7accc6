"""Training data: distilling it, its files, and the order in which it is read."""
