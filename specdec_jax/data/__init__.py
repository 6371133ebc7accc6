"""Text files, JSON Lines and tokenizers."""
