"""Reads checkpoints: their files, their generation config, and each family's weights."""
