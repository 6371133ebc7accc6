"""Whatever guesses the next tokens: the protocol, `copy`, and the two trained kinds."""
