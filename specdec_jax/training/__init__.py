"""Distillation, the objective, and the Optax loop that trains a drafter."""
