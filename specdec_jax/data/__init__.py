"""Files, datasets and tokenizers."""
