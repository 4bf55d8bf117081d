import json
import math

import numpy as np
import pytest
import torch

from rnnlm import checkpoint
from rnnlm.checkpoint import Layer
from rnnlm.corpus.text import TextSettings
from rnnlm.corpus.tokens import Tokens
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.generation import scoring
from rnnlm.generation.engine import open_engine
from rnnlm.nn.model import LanguageModel
from tests.support import arrays_of, prose


def one_stream(layers, ids):
    """Each token's loss, and whether it was the likeliest, from the reference."""
    ids = torch.tensor(ids).long()
    with torch.no_grad():
        logits = LanguageModel(layers, "reference").eval()(ids[:-1, None])[0][:, 0].double()
    losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
    return losses.numpy(), (logits.argmax(-1) == ids[1:]).numpy()


@pytest.mark.parametrize("tokens", ["chars", "bytes"])
@pytest.mark.parametrize("use_masks", [0, 1])
def test_figures(cli, tokens, use_masks):
    cli.preprocess(None, "--tokens", tokens, "--mask-regex", "the")
    cli.train("--use-masks", use_masks)
    model, arrays = checkpoint.load("models/output_0"), arrays_of()
    ids = arrays["test"]
    losses, hits = one_stream(model.layers, ids)
    counts = arrays["test_mask"][1:] == 1 if use_masks else np.ones(len(losses), bool)
    text = b"".join(model.vocabulary.tokens[index] for index in ids[1:][counts]).decode()
    wanted = {
        "loss": losses[counts].mean(),
        "bpc": losses[counts].sum() / len(text) / math.log(2),
        "perplexity": math.exp(losses[counts].mean()),
        "accuracy": hits[counts].mean(),
        "tokens": counts.sum(),
    }
    result = cli("eval", "--split", "test", "--json", "--use-masks", use_masks)
    assert json.loads(result.out) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("update_bias", [0, -3, -9])
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_rows_equal_one_stream_however_long_the_memory(monkeypatch, update_bias, backend):
    monkeypatch.setattr(scoring, "_MIN_ROW", 200)
    monkeypatch.setattr(scoring, "_BLOCK", 1500)
    torch.manual_seed(0)
    shapes = [Layer("Embedding", 5, 6), Layer("GRU", 6, 8), Layer("Linear", 8, 5)]
    layers = LanguageModel(shapes).export()
    layers[1].tensors["bias"][:8] = update_bias
    layers[2].tensors["weight"][:] *= 20
    ids = np.random.default_rng(0).integers(5, size=3707, dtype=np.int32)
    vocabulary = Vocabulary(tuple(bytes([97 + n]) for n in range(5)), TextSettings())
    pieces = map(Tokens, np.array_split(ids, 9))
    result = scoring.score(open_engine(layers, backend=backend), vocabulary, pieces)
    assert result.tokens == len(ids) - 1
    assert result.loss == pytest.approx(one_stream(layers, ids)[0].mean(), abs=1e-3)


def test_rows_equal_one_stream_when_a_memory_shows_only_later(monkeypatch):
    """Token 0 sets one unit for good. It sways the output only after token 1, which is rare."""
    monkeypatch.setattr(scoring, "_MIN_ROW", 200)
    tensors = [
        {"weight": [[1, 0], [0, 1], [0, 0]]},
        {"weight": [[20, 0], [0, 20], [10, 10], [0, 0]], "bias": [-5, -20]},
        {"weight": [[0, 0], [0, 0], [0, 9]], "bias": [0, 0, 0]},
    ]
    shapes = ("Embedding", 3, 2), ("RNN", 2, 2), ("Linear", 2, 3)
    layers = [
        Layer(*shape, tensors={name: np.float32(value) for name, value in arrays.items()})
        for shape, arrays in zip(shapes, tensors, strict=True)
    ]
    ids = np.full(1001, 2, np.int32)
    ids[0], ids[150::200] = 0, 1
    vocabulary = Vocabulary((b"a", b"b", b"c"), TextSettings())
    result = scoring.score(open_engine(layers), vocabulary, [Tokens(ids)])
    assert result.loss == pytest.approx(one_stream(layers, ids)[0].mean(), abs=1e-4)


def test_a_dataset_with_other_ids_scores_like_its_text(trained):
    text = prose(seed=3)[::-1]
    trained.preprocess(text, "--output-h5", "other.h5", "--val-frac", 0, "--test-frac", 0)
    messy = text.replace("\n", "\r\n").encode("utf-16")
    by_text = trained("eval", "--text", "-", stdin=messy).out
    assert trained("eval", "--input-h5", "other.h5", "--split", "train").out == by_text
    assert "nothing to score" in trained.refuses("eval", "--input-h5", "other.h5")


def test_unknown_text(trained):
    assert "'Z'" in trained.refuses("eval", "--text", "-", stdin=b"the Zcat")
    skipped = trained("eval", "--text", "-", "--skip-unknown", stdin=b"the Zcat")
    assert skipped.out == trained("eval", "--text", "-", stdin=b"the cat").out
    assert "minimum is 2" in trained.refuses("eval", "--text", "-", stdin=b"t")
    trained.preprocess("Z cat" * 40)
    assert "'Z'" in trained.refuses("eval")
    assert "15 tokens" in trained("eval", "--skip-unknown").out
