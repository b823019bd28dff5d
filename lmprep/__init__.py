"""From raw text to a trained language model, with an exact account of what it saw."""

__version__ = "0.1.0"
