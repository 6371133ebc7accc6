"""Runs a verifier on arrays and returns token ids: the scheduler, the programs, and tuning."""
