"""The drafters, which propose tokens: the protocol, `copy`, a smaller model, and trained ones."""
