"""Whatever guesses the next tokens: the protocol, `copy`, and the block drafter."""
