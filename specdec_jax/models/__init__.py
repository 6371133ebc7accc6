"""One encoder-decoder, and an importer for each family of checkpoints."""
