"""Turns examples into results, in order: the windows, further requests, and choice of drafts."""
