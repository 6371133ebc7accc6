"""Distillation, the objectives, and the Optax loop that trains a drafter."""
