"""Tells a text option that was left out from one that was given as empty text."""


class NotGiven(str):
    """The default of such an option. It reads as empty text, and is stored as that."""
