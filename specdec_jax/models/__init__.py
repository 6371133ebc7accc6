"""The verifier's protocol, our encoder-decoder networks, and the importers of checkpoints."""
