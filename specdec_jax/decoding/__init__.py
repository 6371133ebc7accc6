"""The speculative loop, its rules, and the batching around it."""
