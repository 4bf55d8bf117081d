"""A checkpoint with more arrays and facts, in one safetensors file that is replaced in one step."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from rnnlm import files
from rnnlm.checkpoint import native
from rnnlm.checkpoint.layers import Checkpoint


@dataclass(frozen=True)
class Bundle:
    checkpoint: Checkpoint
    facts: dict[str, Any]
    arrays: dict[str, NDArray[Any]]


def write(path: Path, bundle: Bundle) -> None:
    document, weights = native.encode(bundle.checkpoint)
    arrays = {"weights": weights, **bundle.arrays}
    text = json.dumps({"checkpoint": document, "facts": bundle.facts}, allow_nan=False)
    metadata = {"rnnlm": text, "sha256": _checksum(text, arrays)}
    # Writing to a file needs no copy in memory. But the library makes a private temporary file, so
    # it gets a folder that the next save clears.
    folder = path.with_name(f".{path.name}.saving")
    with files.replacing(path) as (partial,):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            safetensors.numpy.save_file(arrays, folder / path.name, metadata)
            partial.touch()
            shutil.copymode(partial, folder / path.name)
            os.replace(folder / path.name, partial)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def read(path: Path) -> Bundle:
    with files.parsing(path):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                text = metadata["rnnlm"]
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise ValueError(error) from error
        if metadata["sha256"] != _checksum(text, arrays):
            raise ValueError("its checksum does not match")
        content = json.loads(text)
        checkpoint = native.decode(content["checkpoint"], arrays.pop("weights"), path)
        return Bundle(checkpoint, content["facts"], arrays)


def _checksum(text: str, arrays: dict[str, NDArray[Any]]) -> str:
    checksum = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name} {array.dtype} {array.shape}".encode())
        checksum.update(array.data)
    return checksum.hexdigest()
