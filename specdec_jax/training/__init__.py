"""Distillation, and the Optax loop that trains a drafter or a verifier."""
