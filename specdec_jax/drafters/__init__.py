"""Whatever guesses the next tokens: the protocol, `copy`, and the kinds that are trained."""
