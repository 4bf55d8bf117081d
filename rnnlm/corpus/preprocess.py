"""Turns text into a dataset, in bounded memory."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from rnnlm import files
from rnnlm.corpus import dataset, masks, sources, subword_learning, subwords, text
from rnnlm.corpus.dataset_writer import Spool, id_type, write_h5
from rnnlm.corpus.tokenizer import tokenizer_for
from rnnlm.corpus.tokens import UnknownCharacterError
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.errors import UserError
from rnnlm.limits import MAX_VOCABULARY, MIN_CORPUS_TOKENS, MIN_TRAIN_TOKENS
from rnnlm.options import FRACTION, POSITIVE, Options, Rule, one_of, option

_DEFAULT_INPUT = "data/tiny-shakespeare.txt"
_DEFAULT_SIZES = {"bpe": 1000, "words": 20_000}
_DEFAULT_MIN_COUNT = 5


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
        None, "what a token is (chars, or as in --input-json)", one_of(*text.TOKEN_KINDS)
    )
    vocab_size: int | None = option(
        None, "tokens at most (1000 for bpe, 20000 for words)",
        Rule(lambda size: 0 < size <= MAX_VOCABULARY, f"from 1 to {MAX_VOCABULARY}"),
    )  # fmt: skip
    min_count: int | None = option(None, "words rarer than this are spelled out (5)", POSITIVE)
    tokenizer: str | None = option(None, "take the tokens from this Hugging Face tokenizer.json")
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
        if self.tokenizer and (self.tokens or self.input_json):
            raise UserError("--tokenizer settles the tokens; drop --tokens and --input-json")
        if self.input_json and self.tokens in _DEFAULT_SIZES:
            raise UserError("--input-json settles the tokens; drop --tokens")
        if self.vocab_size and self.tokens not in _DEFAULT_SIZES:
            raise UserError("--vocab-size needs --tokens bpe or --tokens words")
        if self.min_count and self.tokens != "words":
            raise UserError("--min-count needs --tokens words")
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
    watch = _Utf8Watch(text.read(inputs, start.settings, options.encoding))

    for path in (h5_path, json_path):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.remove_leftovers(path)
    # Beside the output, since the system's temporary folder is often held in memory.
    folder = h5_path.parent
    with files.replacing(h5_path, json_path) as (new_h5, new_json), contextlib.ExitStack() as stack:
        blocks: Iterable[str] = watch
        if options.tokens in _DEFAULT_SIZES:
            file = tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=folder)  # noqa: SIM115
            blocks = kept = subword_learning.KeptText(watch, stack.enter_context(file))
            start = _learned_vocabulary(kept, options, start.settings)
        ids, weights = (
            Spool(stack.enter_context(tempfile.TemporaryFile(dir=folder))) for _ in "ab"
        )
        tokenizer, masked = tokenizer_for(start, grows=not options.freeze_vocab), 0
        try:
            for block in tokenizer.encode(masks.mark(blocks, pattern)):
                ids.append(block.ids.astype(id_type(len(tokenizer.tokens)), copy=False))
                if block.mask is not None:
                    weights.append(block.mask)
                    masked += len(block.mask) - int(np.count_nonzero(block.mask))
        except UnknownCharacterError as error:
            advice = (
                "use other tokens, such as --tokens bpe"
                if start.tokenizer
                else "drop --freeze-vocab"
            )
            raise UserError(
                f"{options.tokenizer or options.input_json} cannot spell {error} as it stands in "
                f"the text; {advice}"
            ) from error

        sizes = _split_sizes(len(ids), options)
        settings = dataclasses.replace(
            start.settings, is_utf8=start.settings.is_utf8 and watch.is_utf8
        )
        vocabulary = Vocabulary(tuple(tokenizer.tokens), settings, start.tokenizer)
        write_h5(new_h5, {"": ids, "_mask": weights} if pattern else {"": ids}, sizes, vocabulary)
        new_json.write_text(json.dumps(vocabulary.to_json()))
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
    try:
        with h5py.File(path, "r", locking=False) as file:
            names = {name.removesuffix("_mask") for name in file}
            return names <= {*dataset.SPLITS} and getattr(file.get("train"), "ndim", 0) == 1
    except OSError:
        return False


def _is_vocabulary(path: Path) -> bool:
    try:
        document = files.read_json(path)
    except UserError:
        return False
    return "idx_to_token" in document and "layers" not in document


def _starting_vocabulary(options: PreprocessOptions) -> Vocabulary:
    settings = (
        text.BYTES if options.tokens == "bytes" else text.TextSettings(options.tokens or "chars")
    )
    if options.tokenizer:
        with files.parsing(path := Path(options.tokenizer)):
            return subwords.vocabulary_of(files.read_json(path), text.TextSettings("tokenizer"))
    if not options.input_json:
        return Vocabulary((), settings)
    path = Path(options.input_json)
    vocabulary = Vocabulary.from_json(files.read_json(path), path)
    if options.tokens in (None, vocabulary.settings.tokens):
        return vocabulary
    return Vocabulary(vocabulary.tokens, settings)


def _learned_vocabulary(
    kept: subword_learning.KeptText, options: PreprocessOptions, settings: text.TextSettings
) -> Vocabulary:
    if not kept.characters:
        _split_sizes(0, options)
    sample = kept.sample(1 - options.val_frac - options.test_frac)
    size = options.vocab_size or _DEFAULT_SIZES[settings.tokens]
    if settings.tokens == "bpe":
        return subwords.vocabulary_of(subword_learning.learn_bpe(sample, size), settings)
    min_count = options.min_count or _DEFAULT_MIN_COUNT
    definition = subword_learning.learn_words(sample, kept.characters, size, min_count)
    return subwords.vocabulary_of(definition, settings)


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
