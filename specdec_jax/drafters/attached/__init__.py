"""The attached drafter: a small network that reads the verifier's hidden states."""
