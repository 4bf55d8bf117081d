import json
import math
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from rnnlm import checkpoint
from rnnlm.corpus import sources, subwords
from rnnlm.corpus.tokenizer import Encoder
from tests.support import arrays_of, prose, python, spelled, stats_of, tokens_of, whole

TEXT = "नमस्ते 常记  😀 zebra\n\n" + prose(3000)


def write_tokenizer(style):
    """In the manner of GPT-2, of Llama, or of uncased BERT."""
    stages, special = tokenizers.pre_tokenizers, ["<|end|>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=style == "llama"))
    if style == "gpt2":
        tokenizer.pre_tokenizer = stages.ByteLevel(add_prefix_space=False)
    elif style == "llama":
        tokenizer.pre_tokenizer = stages.Metaspace()
        special += [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        tokenizer.normalizer, tokenizer.pre_tokenizer = (
            tokenizers.normalizers.Lowercase(),
            stages.Whitespace(),
        )
    alphabet = stages.ByteLevel.alphabet() if style == "gpt2" else []
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([prose()], trainer)
    tokenizer.enable_truncation(50)
    tokenizer.save("tokenizer.json")
    tokenizer.no_truncation()
    return tokenizer


@pytest.fixture(params=["bpe", "words", "gpt2", "llama"])
def flags(request, cli):
    if request.param in ("bpe", "words"):
        return "--tokens", request.param, "--vocab-size", 300
    write_tokenizer(request.param)
    return "--tokenizer", "tokenizer.json"


def test_no_text_is_lost_wherever_blocks_fall(cli, flags, monkeypatch):
    cli.preprocess(TEXT, *flags)
    wanted = spelled()
    assert b"".join(wanted) == TEXT.encode()
    assert len(wanted) < len(TEXT) / 2
    monkeypatch.setattr(sources, "BLOCK_BYTES", 7)
    monkeypatch.setattr(subwords, "_PIECE", 20)
    monkeypatch.setattr(subwords, "_LONGEST_PIECE", 90)
    cli.preprocess(
        unicodedata.normalize("NFD", TEXT).replace("\n", "\r\n").encode("utf-16"), *flags
    )
    assert spelled() == wanted


def test_checkpoints_tokenise_as_the_corpus_was_and_count_characters(cli, flags):
    cli.preprocess(TEXT, *flags)
    Path("tokenizer.json").unlink(missing_ok=True)
    cli.train()
    vocabulary = checkpoint.load("models/output_0").vocabulary
    ids = np.concatenate([block.ids for block in Encoder(vocabulary).encode([TEXT], "", False)])
    np.testing.assert_array_equal(ids, whole())
    assert cli("sample", "--start-text", "zebra 常").out.startswith("zebra 常")

    figures = json.loads(cli("eval", "--json").out)
    characters = len(
        b"".join(tokens_of()[index] for index in arrays_of()["val"][1:]).decode(errors="ignore")
    )
    bits = figures["loss"] * figures["tokens"] / math.log(2)
    assert (
        stats_of()["val_bpc"][0]
        == pytest.approx(figures["bpc"])
        == pytest.approx(bits / characters)
    )
    cli.preprocess(TEXT, "--input-json", "models/output_0.json", "--output-h5", "again.h5")
    assert spelled("again") == spelled()


def test_ids_are_the_tokenizers_own(cli):
    tokenizer, text = write_tokenizer("gpt2"), TEXT + "<|end|>" + prose(20_000)
    cli.preprocess(text, "--tokenizer", "tokenizer.json")
    assert whole().tolist() == tokenizer.encode(text).ids


def test_rare_words_are_spelled_out_and_validation_text_teaches_nothing(cli):
    text = "the cat " * 40 + "thecat cat cats cats " + "the dog " * 10
    cli.preprocess(text, "--tokens", "words", "--min-count", 3, "--val-frac", 0.2, "--test-frac", 0)
    assert {token for token in tokens_of() if len(token) > 1} == {b" the", b" cat"}
    assert b"| |t|h|e|c|a|t| cat| |c|a|t|s|" in b"|".join(spelled())
    cli.train()
    assert "'Z'" in cli.refuses("sample", "--start-text", "the Zcat")


def test_a_token_is_masked_only_if_all_of_it_is(cli):
    cli.preprocess("Bob: hi there\n" * 20, "--tokens", "words", "--mask-regex", r"^\w+: ")
    counted = [token for token, weight in zip(spelled(), whole("_mask"), strict=True) if weight]
    assert counted == [b" hi", b" there", b"\n"] * 20


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tokenizer", "tokenizer.json"], "cannot spell"),
        (["--tokenizer", "other.json"], "other.json"),
        (["--tokenizer", "tokenizer.json", "--tokens", "bpe"], "--tokenizer"),
        (["--tokens", "bpe", "--vocab-size", 100], "at least 256"),
        (["--tokens", "words", "--vocab-size", 3], "--vocab-size"),
        (["--tokenizer", "partial.json"], "tokenizer fails"),
        (["--vocab-size", 300], "--tokens bpe"),
    ],
    ids=str,
)
def test_refusals(cli, flags, cause):
    write_tokenizer("bert")
    Path("partial.json").write_text('{"model": {"type": "Unigram", "vocab": [["a", -1.0]]}}')
    Path("other.json").write_text('{"model": {"type": "Nonsense"}}')
    assert cause in cli.refuses("preprocess", "--input", "-", *flags, stdin=TEXT.encode())


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_large_vocabulary_never_holds_all_its_logits(cli, backend):
    cli.preprocess("".join(chr(0xF0000 + index) for index in range(50_000)))
    script = (
        "import resource, sys; from rnnlm.cli import main; assert main(sys.argv[1:]) == 0;"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=sys.stderr)"
    )
    done = python(
        "-c", script, "train", "--batch-size", 128, "--embedding-dim", 8, "--hidden-dim", 8,
        "--num-epochs", 1, "--max-batches", 1, "--backend", backend, "--device", "cpu",
    )  # fmt: skip
    assert int(done.stderr.split()[-1]) * 1024 < 128 * 64 * 50_000 * 4
