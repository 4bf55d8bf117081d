import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from rnnlm import checkpoint
from rnnlm.nn.model import LanguageModel
from tests.support import CELLS, random_checkpoint, saved, tokens_of


def assert_same_as_the_reference(path, layers):
    onnx.checker.check_model(path, full_check=True)
    session, random = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    module = LanguageModel(layers, "reference").eval()
    for steps, rows in ((1, 1), (23, 3)):
        tokens = random.integers(layers[0].input_dim, size=(steps, rows))
        state = [
            [random.uniform(-1, 1, (rows, width)).astype("f") for width in layer.state_widths]
            for layer in layers
            if layer.has_state
        ]
        feed = {
            f"{name}{number}": part
            for number, parts in enumerate(state)
            for name, part in zip("hc", parts, strict=False)
        }
        results = session.run(["logits", *(f"next_{n}" for n in feed)], feed | {"tokens": tokens})
        logits, after = module(torch.tensor(tokens), [tuple(map(torch.tensor, p)) for p in state])
        for result, wanted in zip(results, [logits, *sum(after, ())], strict=True):
            np.testing.assert_allclose(result, wanted.detach(), atol=1e-4)


@pytest.mark.parametrize("rate", [0, 0.3])
@pytest.mark.parametrize("kind", CELLS)
def test_onnx_runtime_gives_the_same_logits_and_states(cli, kind, rate):
    model = random_checkpoint(kind, rate=rate)
    assert cli("export", "--checkpoint", saved(model) + ".json").out == "Wrote model.onnx\n"
    assert_same_as_the_reference("model.onnx", model.layers)
    operators = {node.op_type for node in onnx.load("model.onnx").graph.node}
    assert ("Scan" if rate else kind.removeprefix("GRID")) in operators


def test_a_trained_model_with_dropout_and_its_vocabulary(cli):
    cli.preprocess(None, "--tokens", "bytes")
    cli.train("--dropout", 0.2)
    cli("export", "--output", "new/m.onnx")
    assert_same_as_the_reference("new/m.onnx", checkpoint.load("models/output_best").layers)
    facts = onnxruntime.InferenceSession("new/m.onnx").get_modelmeta().custom_metadata_map
    Path("v.json").write_text(json.dumps({k: json.loads(v) for k, v in facts.items()}))
    assert tokens_of("v.json") == tokens_of()


def test_mistakes(cli):
    name = saved(random_checkpoint("TRANSFORMER"))
    assert "Transformer cannot" in cli.refuses("export", "--checkpoint", name)
    assert "end in .onnx" in cli.refuses("export", "--checkpoint", name, "--output", "model.json")
    assert not Path("model.onnx").exists()
