"""Turns text into a dataset, in one pass and in bounded memory."""

import dataclasses
import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from numpy.typing import NDArray

from rnnlm import files
from rnnlm.corpus import dataset, masks, sources, text
from rnnlm.corpus.tokenizer import Tokenizer, UnknownCharacterError
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.errors import UserError
from rnnlm.limits import MIN_CORPUS_TOKENS, MIN_TRAIN_TOKENS
from rnnlm.options import FRACTION, Options, one_of, option
from rnnlm.progress import Progress

_DEFAULT_INPUT = "data/tiny-shakespeare.txt"
_BLOCK = 1 << 20


@dataclass(frozen=True)
class PreprocessOptions(Options):
    """Turn text into a dataset: an HDF5 file of token ids, and a JSON vocabulary."""

    input: tuple[str, ...] = option(
        (), "files, folders, or - for standard input", aliases=["input_file", "input_txt"]
    )
    dataset: str | None = option(None, "a built-in corpus", one_of(*sources.BUILT_IN))
    output_h5: str = option("data/tiny-shakespeare.h5", "the dataset to write")
    output_json: str | None = option(None, "the vocabulary to write (beside the HDF5 file)")
    val_frac: float = option(0.1, "share of the text for validation", FRACTION)
    test_frac: float = option(0.1, "share of the text for testing", FRACTION)
    tokens: str | None = option(
        None, "what a token is (chars, or as in --input-json)", one_of("chars", "bytes")
    )
    encoding: str = option("utf-8", "for files with no byte-order mark", text.ENCODING)
    input_json: str | None = option(None, "start from this vocabulary or checkpoint JSON")
    freeze_vocab: bool = option(False, "refuse text that --input-json does not cover")
    mask_regex: str | None = option(None, "matches count for nothing under train's --use-masks")
    quiet: bool = option(False, "print errors only")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.val_frac + self.test_frac >= 1:
            raise UserError(
                "--val-frac and --test-frac leave nothing to train on; keep their sum below 1"
            )
        if self.input and self.dataset:
            raise UserError("give --input or --dataset, not both")
        if self.freeze_vocab and not self.input_json:
            raise UserError("--freeze-vocab needs a vocabulary; give one with --input-json")


@dataclass(frozen=True)
class Summary:
    h5_path: Path
    json_path: Path
    vocabulary: Vocabulary
    sizes: dict[str, int]
    masked: int | None


def preprocess(options: PreprocessOptions) -> Summary:
    h5_path = Path(options.output_h5)
    json_path = Path(options.output_json or dataset.json_beside(options.output_h5))
    pattern = None if options.mask_regex is None else masks.compile_pattern(options.mask_regex)
    inputs = _find_inputs(options)
    _check_outputs(h5_path, json_path, inputs)
    start = _starting_vocabulary(options)
    tokenizer = Tokenizer(start, grows=not options.freeze_vocab)
    blocks = _Utf8Watch(text.read(inputs, start.settings, options.encoding))

    for path in (h5_path, json_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    # Beside the output, since the system's temporary folder is often held in memory.
    with (
        files.replacing(h5_path) as partial,
        tempfile.TemporaryFile(dir=h5_path.parent) as id_file,
        tempfile.TemporaryFile(dir=h5_path.parent) as mask_file,
    ):
        ids, weights, masked = _Spool(id_file), _Spool(mask_file), 0
        try:
            for block in tokenizer.encode(masks.mark(blocks, pattern)):
                ids.append(block.ids.astype(_id_type(len(tokenizer.tokens))))
                if block.mask is not None:
                    weights.append(block.mask)
                    masked += len(block.mask) - int(np.count_nonzero(block.mask))
        except UnknownCharacterError as error:
            raise UserError(
                f"the text has {error}, which {options.input_json} lacks; drop --freeze-vocab"
            ) from error

        sizes = _split_sizes(len(ids), options)
        is_utf8 = start.settings.is_utf8 and blocks.is_utf8
        settings = dataclasses.replace(start.settings, is_utf8=is_utf8)
        vocabulary = Vocabulary(tuple(tokenizer.tokens), settings)
        spools = {"": ids, "_mask": weights} if pattern else {"": ids}
        _write_h5(partial, spools, sizes, vocabulary)
        files.write_json(json_path, vocabulary.to_json())
    return Summary(h5_path, json_path, vocabulary, sizes, masked if pattern else None)


def _find_inputs(options: PreprocessOptions) -> list[sources.Source]:
    if options.dataset:
        return [sources.BUILT_IN[options.dataset]()]
    if not options.input and not Path(_DEFAULT_INPUT).exists():
        raise UserError("name the text with --input FILE, or try --dataset python-docs")
    return sources.find(options.input or [_DEFAULT_INPUT])


def _check_outputs(h5_path: Path, json_path: Path, inputs: list[sources.Source]) -> None:
    """An earlier dataset may be replaced. Nothing else may."""
    if h5_path.resolve() == json_path.resolve():
        raise UserError(f"both outputs would be {h5_path}; change --output-h5 or --output-json")
    outputs = (h5_path, "--output-h5", _is_dataset), (json_path, "--output-json", _is_vocabulary)
    for path, flag, is_replaceable in outputs:
        if not path.exists():
            continue
        if any(source.path and source.path.samefile(path) for source in inputs):
            raise UserError(f"{path} is both an input and an output; change {flag}")
        if not path.is_file() or (path.stat().st_size and not is_replaceable(path)):
            raise UserError(f"{path} exists and is not part of a dataset; move it or change {flag}")


def _is_dataset(path: Path) -> bool:
    return bool(h5py.is_hdf5(path))


def _is_vocabulary(path: Path) -> bool:
    try:
        document = files.read_json(path)
    except UserError:
        return False
    return "idx_to_token" in document and "layers" not in document


def _starting_vocabulary(options: PreprocessOptions) -> Vocabulary:
    settings = text.BYTES if options.tokens == "bytes" else text.TextSettings()
    if not options.input_json:
        return Vocabulary((), settings)
    path = Path(options.input_json)
    vocabulary = Vocabulary.from_json(files.read_json(path), path)
    if options.tokens in (None, vocabulary.settings.tokens):
        return vocabulary
    return Vocabulary(vocabulary.tokens, settings)


def _split_sizes(total: int, options: PreprocessOptions) -> dict[str, int]:
    if total < MIN_CORPUS_TOKENS:
        raise UserError(f"the text has {total} tokens, and the minimum is {MIN_CORPUS_TOKENS}")
    val, test = int(options.val_frac * total), int(options.test_frac * total)
    if total - val - test < MIN_TRAIN_TOKENS:
        raise UserError(
            f"training needs a minimum of {MIN_TRAIN_TOKENS} tokens; "
            "lower --val-frac or --test-frac"
        )
    return {"train": total - val - test, "val": val, "test": test}


def _id_type(vocabulary_size: int) -> np.dtype[Any]:
    """The narrowest type that pytorch-rnn can load too: it has no wide unsigned ones."""
    return np.dtype(
        "u1" if vocabulary_size <= 1 << 8 else "<i2" if vocabulary_size <= 1 << 15 else "<i4"
    )


class _Utf8Watch:
    """Passes text through, and notes whether any of it stands for bytes that are not UTF-8."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self._blocks, self.is_utf8 = blocks, True

    def __iter__(self) -> Iterator[str]:
        for block in self._blocks:
            if self.is_utf8 and not block.isascii():
                try:
                    block.encode("utf-16-le")  # the quickest codec that refuses surrogates
                except UnicodeEncodeError:
                    self.is_utf8 = False
            yield block


class _Spool:
    """An array on disk whose length, and widest type, are known only at the end."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._counts: dict[np.dtype[Any], int] = {}  # types only widen, so this keeps their order

    def __len__(self) -> int:
        return sum(self._counts.values())

    @property
    def dtype(self) -> np.dtype[Any]:
        return list(self._counts)[-1]

    def append(self, values: NDArray[Any]) -> None:
        self._file.write(values.data)
        self._counts[values.dtype] = self._counts.get(values.dtype, 0) + len(values)

    def blocks(self) -> Iterator[NDArray[Any]]:
        self._file.seek(0)
        for dtype, count in self._counts.items():
            for start in range(0, count, _BLOCK):
                content = self._file.read(min(_BLOCK, count - start) * dtype.itemsize)
                yield np.frombuffer(content, dtype).astype(self.dtype, copy=False)


def _write_h5(
    path: Path, spools: dict[str, _Spool], sizes: dict[str, int], vocabulary: Vocabulary
) -> None:
    checksum = hashlib.sha256()
    # The 1.8 format checksums its own structure, and every reader since 2008 opens it.
    with (
        path.open("w+b") as raw,
        h5py.File(raw, "w", libver=("v108", "v108")) as file,
        Progress("Writing", sum(map(len, spools.values())), "values") as progress,
    ):
        for suffix, spool in spools.items():
            arrays = [
                file.create_dataset(name + suffix, (size,), spool.dtype)
                for name, size in sizes.items()
            ]
            offset = 0
            for block in spool.blocks():
                checksum.update(block.data)
                start = offset
                for array in arrays:
                    part = block[max(-start, 0) : max(len(array) - start, 0)]
                    if len(part):
                        array[max(start, 0) : max(start, 0) + len(part)] = part
                    start -= len(array)
                offset += len(block)
                progress.advance(len(block))
        file.attrs[dataset.CONTENT_ATTRIBUTE] = np.bytes_(checksum.hexdigest())
        file.attrs[dataset.VOCABULARY_ATTRIBUTE] = np.bytes_(vocabulary.digest())
