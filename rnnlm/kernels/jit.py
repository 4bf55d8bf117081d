"""Compiles kernels on first use, and keeps them in Numba's cache."""

import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, event

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so they need no reference counts, and never raise.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def helper(function: Function) -> Function:
    """Make `function` callable from kernels."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    return cast(Function, numba.njit(**options)(function))


@functools.cache
def native(function: Callable[..., None]) -> Any:
    """Compile a function of integers with the C calling convention, to be called by address."""
    return _compile(function, lambda types: numba.cfunc(types, cache=True, **_OPTIONS))


@functools.cache
def threaded(function: Callable[..., None]) -> Any:
    """Compile a function of integers that holds a `prange` loop."""
    return _compile(
        function, lambda types: numba.njit(types, cache=True, parallel=True, nogil=True)
    )


@functools.cache
def ordinary(function: Callable[..., Any], signature: str) -> Any:
    """Compile a function that may take arrays and allocate."""
    return _compile(function, lambda _: numba.njit(signature, cache=True))


def _compile(function: Callable[..., None], decorator: Callable[[Any], Any]) -> Any:
    # Numba names a cache file after the function and notices edits to its own file only.
    function.__qualname__ = f"{function.__name__}_{_source_digest()}"
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    with event.install_listener("numba:run_pass", _Announcer()):
        try:
            return decorator(signature)(function)
        except (EOFError, UnpicklingError):  # a power cut tore Numba's cache file
            caching.FunctionCache(function).flush()
            return decorator(signature)(function)


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@functools.cache
def _announce() -> None:
    log.info("Compiling kernels for this CPU. It takes a few seconds, and only the first time.")


class _Announcer(event.Listener):
    def on_start(self, _: Any) -> None:
        _announce()

    def on_end(self, _: Any) -> None:
        pass
