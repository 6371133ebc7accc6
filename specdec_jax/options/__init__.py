"""The options that the commands and the API share. Nothing here imports JAX."""
