"""Train recurrent character-level language models, and write text with them."""

__version__ = "0.1.0"
