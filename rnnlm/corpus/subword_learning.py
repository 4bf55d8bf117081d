"""Learns BPE tokens or a list of words from a corpus."""

import collections
import json
import logging
from collections.abc import Iterable, Iterator
from typing import IO, Any

import tokenizers

from rnnlm.corpus import masks, subwords
from rnnlm.errors import UserError

log = logging.getLogger(__name__)

# A word with the space before it, a number, punctuation, or white space. Marks belong to words.
_WORD = r" ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,32}(?!\S)|\s"
_BLOCK = 1 << 16
# Learning holds every distinct word in memory, so it reads an even sample of a larger corpus.
_SAMPLE_CHARACTERS = 20_000_000


class KeptText:
    """A corpus in a file, so that it can be read twice even if it came through a pipe."""

    def __init__(self, blocks: Iterable[str], file: IO[str]) -> None:
        self._file, self._size = file, 0
        self.characters: set[str] = set()
        for block in blocks:
            self._size += file.write(block)
            self.characters.update(block)

    def __iter__(self) -> Iterator[str]:
        self._file.seek(0)
        return iter(lambda: self._file.read(_BLOCK), "")

    def sample(self, share: float) -> Iterator[str]:
        """Pieces of the first `share` of the text, so that tokens owe nothing to the rest."""
        left = int(self._size * share)
        stride = left // _SAMPLE_CHARACTERS + 1
        for number, (piece, _) in enumerate(subwords.pieces(masks.mark(self, None))):
            if left <= 0:
                return
            if number % stride == 0:
                yield piece[:left]
            left -= len(piece)


def learn_bpe(sample: Iterable[str], size: int) -> dict[str, Any]:
    """Merges of bytes, so that any text can be encoded."""
    if size < 256:
        raise UserError("--vocab-size must be at least 256 for BPE, which starts from the bytes")
    stages = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = stages.Sequence(
        [_word_splitter(), stages.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, initial_alphabet=stages.ByteLevel.alphabet(),
        show_progress=False,
    )  # fmt: skip
    tokenizer.train_from_iterator(sample, trainer)
    return dict(json.loads(tokenizer.to_str()))


def learn_words(
    sample: Iterable[str], characters: set[str], size: int, min_count: int
) -> dict[str, Any]:
    """BPE with no merges takes a listed word whole, and spells out any other."""
    if size < len(characters):
        raise UserError(f"--vocab-size must be at least {len(characters)}, the text's characters")
    splitter = _word_splitter()
    counts = collections.Counter(
        word for piece in sample for word, _ in splitter.pre_tokenize_str(piece) if len(word) > 1
    )
    common = [word for word, n in counts.most_common(size - len(characters)) if n >= min_count]
    if not common:
        log.warning("No word occurs --min-count times, so all the text is spelled out.")
    ids = {token: index for index, token in enumerate([*sorted(characters), *common])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer = splitter
    return dict(json.loads(tokenizer.to_str()))


def _word_splitter() -> Any:
    return tokenizers.pre_tokenizers.Split(tokenizers.Regex(_WORD), "isolated")
