"""The autograd reference, against oracles outside rnnlm."""

import numpy as np
import pytest
import torch

from rnnlm.nn import cudnn
from rnnlm.nn.layers import LSTM, RECURRENT, RNN, Dropout
from tests.support import CELLS


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("zoneout", [0, 0.3])
def test_gradcheck(kind, zoneout):
    layer = RECURRENT[kind](3, 4, zoneout, zoneout).double()
    names, parts = list(layer.spec.shapes), len(layer.spec.state_widths)

    def run(x, *tensors):
        torch.manual_seed(1)
        weights = dict(zip(names, tensors[parts:], strict=True))
        y, state = torch.func.functional_call(layer, weights, (x, tensors[:parts]))
        return y, *state

    inputs = [torch.randn(3, 2, 3), *torch.randn(parts, 2, 4), *layer.weights]
    assert torch.autograd.gradcheck(run, [t.detach().double().requires_grad_() for t in inputs])


@pytest.mark.parametrize("path", ["auto", "reference", "operator"])
def test_lstm_equals_torch_for_a_batch(path):
    ours, theirs = LSTM(5, 7, backend=path.replace("operator", "auto")), torch.nn.LSTM(5, 7)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.weights, strict=True)))
    x, state = torch.randn(6, 3, 5), torch.randn(2, 3, 7)
    if path == "operator":  # what runs on CUDA
        y, final = cudnn.lstm(x, state.unbind(), ours.weights, torch.float32)
    else:
        y, final = ours(x, state.unbind())
    wanted, wanted_final = theirs(x, (state[:1], state[1:]))
    torch.testing.assert_close((y, torch.stack(final)), (wanted, torch.cat(wanted_final)))
    torch.testing.assert_close(
        torch.autograd.grad(y.square().sum(), ours.weights),
        torch.autograd.grad(wanted.square().sum(), list(theirs.parameters())),
    )


def test_rnn_equals_torch():
    ours, theirs = RNN(5, 7, backend="reference"), torch.nn.RNN(5, 7)
    weights = ours.weight[:5].T, ours.weight[5:].T, ours.bias, torch.zeros(7)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), weights, strict=True)))
    x = torch.randn(6, 3, 5)
    torch.testing.assert_close(ours(x)[0], theirs(x)[0])


@pytest.mark.parametrize("kind", ["GRU", "GRIDGRU"])
def test_gru_and_gridgru_follow_the_equations(kind):
    d, h = 3, 4
    layer = RECURRENT[kind](d, h, 0.25, 0.5, backend="reference").eval()
    x = torch.randn(5, 1, d)
    w, b = (tensor.detach().double().numpy() for tensor in layer.weights)

    def gate(first, width, x, h):
        return (np.concatenate([x, h]) @ w + b)[first : first + width]

    def logistic(value):
        return 1 / (1 + np.exp(-value))

    state, outputs = np.zeros(h), []
    for v in x[:, 0].numpy():
        u, r = logistic(gate(0, h, v, state)) * 0.75, logistic(gate(h, h, v, state))
        y = state = (1 - u) * state + u * np.tanh(gate(2 * h, h, v, r * state))
        if kind == "GRIDGRU":
            u, r = logistic(gate(3 * h, d, v, state)) * 0.5, logistic(gate(3 * h + d, d, v, state))
            y = (1 - u) * v + u * np.tanh(gate(3 * h + 2 * d, d, r * v, state))
        outputs.append(y)
    np.testing.assert_allclose(layer(x)[0][:, 0].detach(), outputs, atol=1e-6)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_zoneout_keeps_old_state_at_its_rate(kind, backend):
    layer = RECURRENT[kind](8, 50, 0.3, backend=backend)
    x, old = torch.randn(1, 400, 8), torch.randn(len(layer.spec.state_widths), 400, 50).unbind()
    kept = [
        [new == before for new, before in zip(layer(x, old)[1], old, strict=True)] for _ in "ab"
    ]
    for part in kept[0]:
        assert part.float().mean().item() == pytest.approx(0.3, abs=0.015)
    assert (kept[0][0] & kept[1][0]).float().mean().item() == pytest.approx(0.09, abs=0.01)

    plain = RECURRENT[kind](8, 50, backend=backend)
    plain.load_state_dict(layer.state_dict())
    expected = [0.3 * a + 0.7 * b for a, b in zip(old, plain(x, old)[1], strict=True)]
    torch.testing.assert_close(list(layer.eval()(x, old)[1]), expected)


def test_dropout_is_unbiased_and_independent():
    y = Dropout(0.2)(torch.ones(50, 40, 100))
    assert y.unique().tolist() == [0, 1.25]
    assert y.mean().item() == pytest.approx(1, abs=0.005)
    for axis in range(3):
        assert ((y - 1) * (y.roll(1, axis) - 1)).mean().abs() < 0.003
    assert Dropout(0.2).eval()(y) is y


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="steps, rows, 5"):
        LSTM(5, 7)(torch.zeros(2, 3, 4))
    with pytest.raises(ValueError, match="tuple of 2"):
        LSTM(5, 7)(torch.zeros(2, 3, 5), (torch.zeros(3, 7),))
