"""Reads a dataset: rnnlm's, pytorch-rnn's or torch-rnn's."""

import contextlib
import hashlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from rnnlm import files
from rnnlm.corpus.tokens import Tokens
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.errors import UserError
from rnnlm.progress import Progress

SPLITS = ("train", "val", "test")
VOCABULARY_ATTRIBUTE = "rnnlm_vocabulary_sha256"
CONTENT_ATTRIBUTE = "rnnlm_content_sha256"

# Larger arrays stay on disk, and are read a window at a time.
IN_MEMORY_BYTES = 64 << 20
_BLOCK = 1 << 18
_MAX_COMPRESSION = 2000


@dataclass(frozen=True)
class Split:
    ids: Any  # a NumPy or HDF5 array
    mask: Any | None
    first_id: int

    def __len__(self) -> int:
        return len(self.ids)

    def windows(self, starts: NDArray[Any], length: int) -> Tokens:
        """Arrays of shape (length, len(starts))."""

        def gather(array: Any) -> Any:
            if isinstance(array, np.ndarray):
                return array[np.arange(length)[:, None] + starts]
            return np.stack([array[start : start + length] for start in starts.tolist()], axis=1)

        return self._read(gather)

    def blocks(self, limit: int | None = None, first: int = 0) -> Iterator[Tokens]:
        stop = len(self) if limit is None else min(limit, len(self))
        for start in range(first, stop, _BLOCK):
            yield self._read(operator.itemgetter(slice(start, min(start + _BLOCK, stop))))

    def _read(self, select: Callable[[Any], Any]) -> Tokens:
        ids = select(self.ids).astype(np.int32) - self.first_id
        return Tokens(ids, None if self.mask is None else select(self.mask))


@dataclass(frozen=True)
class Dataset:
    vocabulary: Vocabulary
    splits: dict[str, Split]
    digest: str  # changes with any token, mask or split


def json_beside(h5_path: str) -> str:
    return h5_path.removesuffix(".h5").removesuffix(".hdf5") + ".json"


@contextlib.contextmanager
def open_dataset(h5_name: str, json_name: str | None, use_masks: bool) -> Iterator[Dataset]:
    """Open a dataset, having checked that it is whole and that the two files belong together."""
    h5_path, json_path = Path(h5_name), Path(json_name or json_beside(h5_name))
    if h5_path.is_file() and not h5py.is_hdf5(h5_path):
        raise UserError(f"{h5_path} is not an HDF5 dataset; make one from text with preprocess")
    for path, flag in ((h5_path, "--input-h5"), (json_path, "--input-json")):
        if not path.is_file():
            raise UserError(f"there is no file {path}; run preprocess first, or set {flag}")
    document = files.read_json(json_path)
    vocabulary = Vocabulary.from_json(document, json_path)
    first_id = int(isinstance(document["idx_to_token"], dict))

    with _reading(h5_path):
        file = h5py.File(h5_path, "r", locking=False)
    with file:
        with _reading(h5_path):
            arrays = _arrays(file, h5_path.stat().st_size)
            content, lowest, highest = _scan(arrays)
            if file.attrs.get(CONTENT_ATTRIBUTE, content.encode()) != content.encode():
                raise ValueError("its checksum does not match")
            stamp = file.attrs.get(VOCABULARY_ATTRIBUTE)

        last_id = first_id + len(vocabulary) - 1
        if stamp is not None:
            belongs = stamp == vocabulary.digest().encode() and not first_id
        else:
            # torch-rnn builds a vocabulary from its text alone, so its last id always occurs.
            belongs = "rnnlm" not in document and (highest == last_id or not first_id)
        if not (belongs and first_id <= lowest and highest <= last_id):
            raise UserError(
                f"{json_path} is not the vocabulary of {h5_path}; set --input-json to the file "
                "that was made with it"
            )
        if use_masks and any(f"{name}_mask" not in arrays for name in SPLITS if len(arrays[name])):
            raise UserError(
                f"{h5_path} has no masks; preprocess with --mask-regex, or drop --use-masks"
            )
        splits = {
            name: Split(arrays[name], arrays.get(f"{name}_mask") if use_masks else None, first_id)
            for name in SPLITS
        }
        identity = [content, vocabulary.digest(), [len(arrays[name]) for name in SPLITS]]
        yield Dataset(vocabulary, splits, files.json_digest(identity))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    with files.parsing(path):
        try:
            yield
        except (OSError, RuntimeError) as error:
            raise ValueError(error) from error


def _arrays(file: h5py.File, file_size: int) -> dict[str, Any]:
    """The splits, then their masks. A missing `val` or `test` is empty."""
    if "train" not in file:
        raise KeyError("train")
    arrays: dict[str, Any] = {name: np.zeros(0, np.uint8) for name in SPLITS}
    for name in (*SPLITS, *(f"{split}_mask" for split in SPLITS)):
        if name not in file:
            continue
        array = file[name]
        if not isinstance(array, h5py.Dataset) or array.ndim != 1 or array.dtype.kind not in "iub":
            raise ValueError(f"{name} is not a one-dimensional array of integers")
        if array.nbytes > file_size * (_MAX_COMPRESSION if array.compression else 1):
            raise ValueError(f"{name} is larger than the file")
        if name not in SPLITS and len(array) != len(arrays[name.removesuffix("_mask")]):
            raise ValueError(f"{name} differs in length from its split")
        arrays[name] = array[:] if array.nbytes <= IN_MEMORY_BYTES else array
    return arrays


def _scan(arrays: dict[str, Any]) -> tuple[str, float, float]:
    """The checksum of all the arrays, and the lowest and highest id."""
    checksum, lowest, highest = hashlib.sha256(), float("inf"), float("-inf")
    with Progress("Checking the dataset", sum(map(len, arrays.values())), "values") as progress:
        for name, array in arrays.items():
            for start in range(0, len(array), _BLOCK):
                block = array[start : start + _BLOCK]
                checksum.update(block)
                if name in SPLITS:
                    lowest, highest = min(lowest, int(block.min())), max(highest, int(block.max()))
                elif block.min() < 0:
                    raise ValueError(f"{name} has a negative weight")
                progress.advance(len(block))
    return checksum.hexdigest(), lowest, highest
