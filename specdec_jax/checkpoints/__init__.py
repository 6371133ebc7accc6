"""Loads and saves models: the hub, the files of a checkpoint, LoRA, and each family."""
