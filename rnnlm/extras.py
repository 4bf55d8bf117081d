"""Libraries that only some features need."""

import importlib
from typing import Any

from rnnlm.errors import UserError


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = (error.name or module).partition(".")[0]
        raise UserError(f"{purpose} needs {package}; run: pip install {package}") from error
