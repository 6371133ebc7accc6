"""A processor for each kind of input, which makes its requests and its results."""
