"""Writing files so that a crash leaves the old one or the new one, and reading JSON."""

import contextlib
import glob
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rnnlm.errors import UserError
from rnnlm.limits import MAX_JSON_BYTES


@contextlib.contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Yield paths to write. Once all are safe on disk, they take the places of `paths`."""
    partials = [path.with_name(f".{path.name}.{os.getpid()}.partial") for path in paths]
    try:
        yield partials
        for partial in partials:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        for partial, path in zip(partials, paths, strict=True):
            os.replace(partial, path)
        for folder in {path.parent for path in paths}:
            sync_folder(folder)
    except OSError as error:
        raise UserError(f"cannot write {paths[0]}: {describe(error)}") from error
    finally:
        for partial in partials:
            with contextlib.suppress(OSError):
                partial.unlink()


def remove_leftovers(path: Path) -> None:
    """Delete what a process that was killed while replacing `path` left behind."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        partial.unlink()


def write(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as (partial,):
        partial.write_bytes(content)


def write_json(path: Path, document: Any) -> None:
    write(path, json.dumps(document, allow_nan=False).encode())


def sync_folder(folder: Path) -> None:
    """Make renames survive a power cut, on systems that can sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def describe(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else str(error)


def read_json(path: Path) -> dict[str, Any]:
    size = path.stat().st_size
    if size > MAX_JSON_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MB for a JSON file")
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(size))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid JSON, so it is cut off or of another kind: {error}"
        ) from error
    if not isinstance(document, dict):
        raise UserError(f"{path} holds no JSON object, so it is no vocabulary or checkpoint")
    return document


def json_digest(document: Any) -> str:
    """A checksum that does not depend on spacing or the order of keys."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report anything amiss in the structure of a file as one line that names the file."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path} is damaged or of another kind: it lacks {error}") from error
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise UserError(f"{path} is damaged or of another kind: {error}") from error
