"""A run that trains or fine-tunes a verifier."""
