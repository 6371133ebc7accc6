"""The commands. Each parses and prints, and imports JAX only once its arguments are good."""
