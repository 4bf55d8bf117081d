import json

import numpy as np
import pytest
import torch

from rnnlm.checkpoint import Layer
from rnnlm.nn.transformer import Transformer
from tests.support import read_json, stats_of

TRANSFORMER = "--layer-type", "transformer", "--heads", 2


@pytest.fixture
def block():
    torch.manual_seed(0)
    block = Transformer(Layer("TRANSFORMER", 8, 5, heads=2, context=4))
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return block


def test_it_equals_attention_written_out(block):
    w = {name: p.detach().double().numpy() for name, p in block.named_parameters()}
    x = torch.randn(9, 1, 8)

    def normalised(v, gain, shift):
        return (v - v.mean()) / np.sqrt(v.var() + 1e-5) * w[gain] + w[shift]

    def turned(v, place):
        return (v[:, :2] + 1j * v[:, 2:]) * np.exp(1j * place * np.array([1, 0.01]))

    rows = x[:, 0].double().numpy()
    qkv = [
        (w["w_qkv"] @ normalised(v, "gain", "shift") + w["b_qkv"]).reshape(3, 2, 4) for v in rows
    ]
    for t, actual in enumerate(block(x)[0][:, 0].detach()):
        seen = range(max(t - 4, 0), t + 1)
        odds = np.exp(
            [(turned(qkv[t][0], t) * turned(qkv[s][1], s).conj()).real.sum(1) / 2 for s in seen]
        )
        mixed = sum(p[:, None] * qkv[s][2] for p, s in zip(odds / odds.sum(0), seen, strict=True))
        v = rows[t] + w["w_out"] @ mixed.ravel() + w["b_out"]
        wide = torch.tensor(w["w_up"] @ normalised(v, "mlp_gain", "mlp_shift") + w["b_up"])
        wanted = v + w["w_down"] @ torch.nn.functional.gelu(wide).numpy() + w["b_down"]
        np.testing.assert_allclose(actual, wanted, atol=1e-4)


@pytest.mark.parametrize("size", [1, 3, 7])
def test_cutting_the_text_changes_nothing(block, size):
    x, state, parts = torch.randn(15, 3, 8), None, []
    for chunk in x.split(size):
        y, state = block(chunk, state)
        parts.append(y)
    torch.testing.assert_close(torch.cat(parts), block(x)[0], atol=1e-4, rtol=0)


def test_through_the_commands(prepared):
    prepared.train(*TRANSFORMER, "--num-epochs", 4, "--learning-rate", 0.02, "--dropout", 0.1)
    stats = stats_of("models/output_3")
    assert stats["val_loss"][-1] < 0.6 * stats["train_loss"][0]
    figures = json.loads(prepared("eval", "--json").out)
    assert figures["loss"] == pytest.approx(min(stats["val_loss"]), abs=1e-5)
    assert len(prepared("sample", "--length", 50, "--start-text", "the").out) == 53
    prepared.train("--load-model", "models/output_best", "--seq-length", 8)
    assert read_json("models/output_0.json")["layers"][1]["context"] == 16
    assert "--heads" in prepared.refuses("train", *TRANSFORMER, "--heads", 7)
    assert "--zoneout" in prepared.refuses("train", *TRANSFORMER, "--zoneout", 0.1)
