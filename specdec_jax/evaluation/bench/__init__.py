"""`specdec bench`: speed, beside our greedy decoding and other libraries."""
