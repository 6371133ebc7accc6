"""A run that trains a drafter, of any kind."""
