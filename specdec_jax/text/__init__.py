"""Tokenizers, sentence splitting, and the page that shows an output step by step."""
