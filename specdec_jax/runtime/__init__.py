"""Decoding's host side: it compiles the loop, feeds it sources, and chooses k."""
