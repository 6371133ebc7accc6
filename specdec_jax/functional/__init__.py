"""Decoding's device side: the loop and what it applies. All of it is compiled."""
