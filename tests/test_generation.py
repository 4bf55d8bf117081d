"""The sampling controls, against a slow sampler that makes one token at a time."""

import codecs
import concurrent.futures
import itertools
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnlm.generation.batch import Batch
from rnnlm.generation.model import Model
from rnnlm.generation.settings import Sampling
from rnnlm.generation.stream import Stream
from rnnlm.kernels.choice import Choices
from rnnlm.kernels.plan import Plan
from tests.support import CELLS, random_checkpoint

PIECES = [*"\nabcAB é", "ab", "b\na", "Éa", "c c"]
BYTE_PIECES = [*b"\nab ", *"éÉ".encode()]


def opened(kind="GRIDGRU", tokens=None, backend="auto", **more):
    return Model.open(random_checkpoint(kind, tokens, **more), "cpu", backend, None, False)


def filtered(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    """Probabilities, by sorting."""
    odds = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-odds)
    odds[order[top_k or len(odds) :]] = 0
    before = np.cumsum(odds[order]) - odds[order]
    odds[order[before >= top_p * odds.sum()]] = 0
    odds[odds < min_p] = 0
    return odds / odds.sum()


@given(
    st.integers(1, 70), st.sampled_from([0.3, 1, 100]), st.integers(0, 80),
    st.sampled_from([1, 0.9, 0.37, 1e-9]), st.sampled_from([0, 0.1, 1]), st.integers(0, 99),
)  # fmt: skip
def test_evenly_spread_draws_follow_the_filtered_softmax(size, heat, top_k, top_p, min_p, seed):
    rows, logits = 2000, np.random.default_rng(seed).normal(0, 2, size)
    plan, choices = Plan(1, rows, threads=1, feedback=True), Choices(1, rows, size)
    choices.filters[:] = 1 / heat, top_k, top_p, min_p, 0
    choices.draws[0] = (np.arange(rows) + 0.5) / rows
    choices.add_to(plan, np.tile(logits.astype(np.float32), (rows, 1)))
    plan.run()
    shares = np.bincount(choices.tokens[1], minlength=size) / rows
    wanted = filtered(logits, heat, top_k, top_p, min_p)
    np.testing.assert_allclose(shares, wanted, atol=1.1 / rows)
    assert not shares[wanted == 0].any()


@torch.no_grad()
def slowly(model, prompt, length, seed, stop, bad_words, softlength_max, softlength_mult, top_k):
    module, tokens = model.module(), model.vocabulary.tokens
    stops, random = [text.encode() for text in stop], np.random.default_rng(seed)
    fed, state, text = model.encode(prompt).tolist() or [0], None, b""

    def offences(data):
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        folded, words = (
            decoder.decode((prompt or "\n").encode() + data).lower(),
            [*bad_words, "\ufffd"],
        )
        return sum(folded.startswith(w.lower(), at) for w in words for at in range(len(folded)))

    def progress(data):
        if any(stop in data for stop in stops):
            return np.inf
        return max(n for stop in stops for n in range(len(stop)) if data.endswith(stop[:n]))

    def draw(logits):
        totals = np.cumsum(filtered(logits, top_k=top_k))
        return int(np.searchsorted(totals, random.random(dtype=np.float32), "right"))

    for written in range(length):
        logits, state = module(torch.tensor(fed)[:, None], state)
        logits = logits[-1, 0].double().numpy()
        if softlength_max and written > softlength_max:
            nearer = np.array([progress(text + token) > progress(text) for token in tokens])
            logits += nearer * softlength_mult * (written - softlength_max)
        is_bad = np.array([offences(text + token) > offences(text) for token in tokens])
        if is_bad[chosen := draw(logits)]:
            if is_bad.all():
                break
            chosen = draw(np.where(is_bad, -np.inf, logits))
        text, fed = text + tokens[chosen], [chosen]
        for end in range(len(text) + 1):
            if ended := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                return text[: end - max(ended)].decode(errors="replace")
    return text.decode(errors="replace")


@st.composite
def controls(draw, letters="\nabB é"):
    stop = draw(st.lists(st.text(letters.replace("B", ""), min_size=1, max_size=4), max_size=2))
    return {
        "length": draw(st.integers(1, 60)),
        "seed": draw(st.integers(0, 999)),
        "top_k": draw(st.sampled_from([0, 0, 3])),
        "stop": stop,
        "bad_words": draw(st.lists(st.text(letters, min_size=1, max_size=3), max_size=4)),
        "softlength_max": draw(st.integers(0, 9)) if stop else 0,
        "softlength_mult": draw(st.sampled_from([0.03, 0.4])),
    }


@pytest.mark.parametrize("tokens", [None, PIECES, [bytes([b]) for b in dict.fromkeys(BYTE_PIECES)]])
def test_text_is_that_of_the_slow_sampler(tokens):
    model = opened("LSTM", tokens)

    @given(st.text("ab é", max_size=4), controls())
    def check(prompt, wanted):
        assert model.generate(prompt, **wanted) == slowly(model, prompt, **wanted)

    check()


@pytest.mark.parametrize("kind", [*CELLS, "TRANSFORMER"])
def test_a_seed_gives_one_text_alone_or_in_any_batch(kind):
    model, most = opened(kind, PIECES), 4 if kind == "TRANSFORMER" else 40

    @settings(max_examples=4)
    @given(st.lists(st.tuples(controls(), st.booleans()), min_size=most, max_size=most))
    def check(requests):
        batch, streams = Batch(model.engine), []
        for wanted, waits in requests:
            rules = model.rules(Sampling(**wanted))
            feed = model.encode("c" * (wanted["seed"] % 30))
            streams.append(Stream(model.vocabulary, model.start(), rules, feed=feed))
            batch.streams.append(streams[-1])
            if waits:
                batch.step()
        while batch.streams:
            batch.step()
        for stream, (wanted, _) in zip(streams, requests, strict=True):
            feed = model.encode("c" * (wanted["seed"] % 30))
            alone = Stream(
                model.vocabulary, model.start(), model.rules(Sampling(**wanted)), feed=feed
            )
            assert stream.take() == "".join(Batch(model.engine).follow(alone))
            np.testing.assert_array_equal(stream.context.state, alone.context.state)

    check()


def test_more_streams_than_rows_all_move_on():
    model = opened()
    batch, rules = Batch(model.engine), model.rules(Sampling(length=0))
    batch.streams += [Stream(model.vocabulary, model.start(), rules) for _ in range(300)]
    batch.step()
    batch.step()
    assert all(stream.written for stream in batch.streams)


def test_unseeded_streams_share_a_torch_batch():
    model, reference = opened(), opened(backend="reference")
    assert [*reference.generate_many(3, top_k=1, length=40)] == [
        model.generate(temperature=0, length=40)
    ] * 3


def test_a_text_ends_when_every_token_is_barred():
    assert opened().generate(bad_words=list("\nabc é"), length=0) == ""
    assert set(opened().generate(bad_words=list("\nab é"), length=50)) == {"c"}


def test_a_soft_limit_ends_a_stop_that_is_unlikely():
    model, wanted = opened(), {"stop": "aBcéaBcé", "length": 3000, "seed": 1}
    assert min(map(len, model.generate_many(5, **wanted))) == 3000
    limited = model.generate_many(20, softlength_max=50, softlength_mult=0.2, **wanted)
    assert all(45 < len(text) < 110 for text in limited)


def test_streams_interleave_and_threads_share_a_model():
    model = opened()
    wanted = [model.generate(seed=seed) for seed in range(4)]
    pieces = itertools.zip_longest(*(model.stream(seed=s) for s in range(4)), fillvalue="")
    assert ["".join(text) for text in zip(*pieces, strict=True)] == wanted
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: model.generate(seed=seed), range(4))) == wanted


def test_the_state_ends_with_a_stop_that_falls_inside_a_token():
    model = opened("GRU", ["\n", "b", "a", "b\na"])
    rules, lasts = model.rules(Sampling(stop=("\n",), bad_words=("bb",), seed=1)), set()
    streams = [Stream(model.vocabulary, model.start(), rules, number=n) for n in range(40)]
    for stream in Batch(model.engine).finish(streams):
        text = f"\n{stream.take()}\n"
        assert stream.context.tail == text.encode()
        ids = np.array(["\nba".index(character) for character in text], np.int32)
        np.testing.assert_array_equal(stream.state, model.start(ids).state)
        lasts.add(len(text) - stream.written)
    assert lasts == {1, 2}


def test_a_model_frees_its_engine_with_no_collection():
    model = opened()
    model.generate(stop="a", bad_words="b")
    engine = weakref.ref(model.engine)
    del model
    assert engine() is None
