import json

import numpy as np
import pytest
import torch

from rnnlm.nn import swap
from rnnlm.nn.layers import RECURRENT
from rnnlm.nn.placement import assign_devices
from rnnlm.training.batches import Epoch
from rnnlm.training.run import open_run
from tests.second_device import SecondDevice
from tests.support import CELLS, stats_of, weights_of

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["meta", pytest.param("cuda:0", marks=no_gpu)])
def other(request):
    if request.param == "meta":
        with SecondDevice():
            yield "meta"
    else:
        yield request.param


def test_ranges_include_both_ends(other):
    def types(*arguments):
        return "".join("c" if d.type == "cpu" else "X" for d in assign_devices(5, *arguments))

    assert types(None, [f"1,2,{other}"]) == "cXXcc"
    assert types(other, ["0,0,cpu", "4,4,cpu"]) == "cXXXc"


@pytest.mark.parametrize("kind", [*CELLS, "TRANSFORMER"])
@pytest.mark.parametrize("layers", ["0,1", "0,0", "2,3"])
def test_mixed_placement_follows_the_cpu(cli, other, kind, layers):
    cli.preprocess(None, "--mask-regex", "cat")
    flags = "--layer-type", kind, "--max-batches", 3, "--max-batches-val", 1, "--use-masks"
    flags += "--seq-length", 4, "--carry-state", int(layers == "2,3"), "--heads", 2
    cli.train(*flags, "--checkpoint-name", "cpu")
    cli.train(*flags, "--layerdevices", f"{layers},{other}", "--swapoutlayers", 0, 1, 2, 3)
    for key, values in stats_of("cpu_0").items():
        np.testing.assert_allclose(stats_of()[key], values, atol=1e-3)


def test_everything_lives_with_its_layer(prepared, other):
    flags = {"layerdevices": (f"0,1,{other}",), "carry_state": True, "dropout": 0.1, "zoneout": 0.1}
    with open_run(flags | {"hidden_dim": 8, "embedding_dim": 8, "seq_length": 4}) as run:
        learner, seen = run.learner, []
        for layer in learner.model.layers[:-1]:
            layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].is_cpu))
        batch = next(Epoch(run.dataset.splits["train"], run.options, 0).batches())
        assert learner.step(batch, 64, 1)().is_applied
    assert seen == [False, False, True, True, True]
    assert [state.is_cpu for state in learner.carried] == [False, True]
    parameters = learner.optimizer.parameters
    for tensors in (
        parameters,
        [p.grad for p in parameters],
        *zip(*learner.optimizer.state, strict=True),
    ):
        assert [tensor.is_cpu for tensor in tensors] == [False] * 3 + [True] * 4


@pytest.mark.parametrize("kind", CELLS)
def test_swap_out_moves_activations_but_not_weights_and_changes_nothing(kind):
    with SecondDevice() as device:
        layer, x = RECURRENT[kind](200, 200).to("meta"), torch.randn(3, 1, 200).to("meta")
        results = []
        for layer.swap_out in (False, True):
            assert device.values_swapped_out == 0
            results.append(torch.autograd.grad(layer(x)[0].sum(), layer.weights[0])[0].cpu())
        assert 3 * 200 <= device.values_swapped_out < 200 * 200
    assert torch.equal(*results)


def test_one_swapped_layer_leaves_once_the_next_has_run():
    with SecondDevice():
        first, second = (RECURRENT["GRU"](4, 4).to("meta") for _ in range(2))
        first.swap_out = True
        y = first(torch.randn(3, 1, 4).to("meta"))[0]
        swapped = list(swap._latest.layer().tensors)
        assert all(each._held is not None for each in swapped)
        second(y)
        assert {each._held for each in swapped} == {None}


def test_runs_and_models_move_between_devices(prepared, other):
    flags = "--max-batches", 2, "--seq-length", 4, "--max-batches-val", 1
    prepared.train(*flags, "--num-epochs", 2, "--checkpoint-name", "cpu")
    prepared.train(*flags, "--device", other)
    prepared("train", "--resume", "--num-epochs", 2, "--device", "cpu")
    np.testing.assert_allclose(weights_of("models/output_1"), weights_of("cpu_1"), atol=1e-3)

    samples, losses = set(), []
    for device in ("cpu", other):
        model = "--checkpoint", "models/output_0", "--device", device
        samples.add(prepared("sample", *model, "--length", 20, "--seed", 3).out)
        losses.append(
            json.loads(prepared("eval", *model, "-text", "-", "-json", stdin=b"the cat").out)
        )
    assert len(samples) == 1
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
