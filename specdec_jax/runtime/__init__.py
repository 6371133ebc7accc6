"""Host code: it loads models, turns examples into batches, and feeds the compiled loop."""
