import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rnnlm.corpus import dataset
from rnnlm.corpus.dataset import Split, open_dataset
from rnnlm.training.batches import Epoch, shuffle
from rnnlm.training.options import TrainOptions
from tests.support import weights_of, write_dataset


def epoch(size, number=0, **options):
    """Over a text whose tokens are their own positions."""
    return Epoch(Split(np.arange(size), np.arange(size) * 2, 0), TrainOptions(**options), number)


@given(st.integers(1, 3000), st.integers(0, 99))
def test_shuffle_is_a_permutation(count, seed):
    assert sorted(shuffle(np.arange(count), count, np.random.default_rng(seed))) == [*range(count)]


def test_shuffle_mixes():
    order = shuffle(np.arange(15_000), 15_000, np.random.default_rng(0))
    assert abs(np.corrcoef(order, np.arange(15_000))[0, 1]) < 0.03
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.03


@given(st.integers(2, 400), st.integers(1, 12), st.integers(1, 9), st.integers(0, 3), st.booleans())
def test_windows(size, length, rows, number, no_offset):
    plan = epoch(size, number, seq_length=length, batch_size=rows, no_offset=no_offset)
    starts = []
    for batch in plan.batches():
        assert batch.inputs.shape == (plan.length, plan.rows)
        assert (batch.inputs.diff(dim=0) == 1).all()
        assert torch.equal(batch.targets, batch.inputs + 1)
        torch.testing.assert_close(batch.shares, batch.targets / batch.targets.sum())
        has_past = batch.inputs[0] >= plan.length
        assert torch.equal(batch.preinputs[:, has_past], batch.inputs[:, has_past] - plan.length)
        assert torch.equal(batch.has_past[0], has_past)
        starts += batch.inputs[0].tolist()
    assert len(set(starts)) == len(starts) > 0
    if size > 2 * length:
        offset = length // 2 if number % 2 and not no_offset else 0
        assert {start % length for start in starts} == {offset}
        assert (size - 1 - offset) // length - len(starts) < rows


def test_order_depends_on_seed_and_epoch_but_not_on_the_first_step():
    def order(number, seed, first=0):
        plan = epoch(2000, number, seq_length=10, batch_size=4, seed=seed)
        return [batch.inputs[0].tolist() for batch in plan.batches(first)]

    assert order(0, 1, 7) == order(0, 1)[7:]
    assert order(0, 1) not in (order(2, 1), order(0, 2))


def test_carried_rows_are_contiguous():
    batches = list(epoch(1000, 1, seq_length=10, batch_size=4, carry_state=True).batches())
    rows = torch.cat([batch.inputs for batch in batches])
    assert rows.T.flatten().tolist() == list(range(5, 965))
    assert all(not len(batch.preinputs) for batch in batches)


def test_doubling():
    plans = [epoch(9000, n, seq_length=8, batch_size=2, double_seq_on=(1, 3)) for n in range(4)]
    assert [(plan.length, plan.rows) for plan in plans] == [(8, 2), (16, 1), (16, 1), (32, 1)]


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", ">i8"])
@pytest.mark.parametrize(
    ("entries", "first"), [(list("abc"), 0), ({"1": "a", "2": "b", "3": "c"}, 1)]
)
def test_the_json_alone_decides_where_ids_start(cli, dtype, entries, first):
    ids, ones = np.array([1, 2] * 30), np.ones(60, "u1")
    write_dataset(
        "d", entries, train=(ids + first).astype(dtype), val=np.zeros(0, dtype), train_mask=ones
    )
    with open_dataset("d.h5", None, use_masks=True) as opened:
        (block,) = opened.splits["train"].blocks()
    assert (block.ids.tolist(), block.mask.tolist()) == (ids.tolist(), ones.tolist())
    assert "no validation" in cli.train("--input-h5", "d.h5", "--use-masks").out


def test_a_dataset_left_on_disk_trains_the_same(cli, monkeypatch):
    cli.preprocess(None, "--mask-regex", "cat")
    cli.train("--use-masks", "--checkpoint-name", "loaded")
    monkeypatch.setattr(dataset, "IN_MEMORY_BYTES", 0)
    with open_dataset("data/tiny-shakespeare.h5", None, False) as opened:
        assert not isinstance(opened.splits["train"].ids, np.ndarray)
    cli.train("--use-masks", "--checkpoint-name", "streamed")
    np.testing.assert_array_equal(weights_of("loaded_0"), weights_of("streamed_0"))
