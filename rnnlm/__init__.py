"""Recurrent character-level language models: train them, and write text with them."""

import importlib
from typing import TYPE_CHECKING, Any

from rnnlm.errors import UserError

if TYPE_CHECKING:
    from rnnlm.api import Model, Score, load, train

__all__ = ["Model", "Score", "UserError", "load", "train"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    """The API is imported on first use, so that commands start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'rnnlm' has no attribute {name!r}")
    return getattr(importlib.import_module("rnnlm.api"), name)
