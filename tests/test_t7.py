import json
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.t7_writer import Module, checkpoint_bytes, mean_loss, random_modules, serialise


@pytest.mark.parametrize("cell", ["nn.LSTM", "nn.VanillaRNN"])
@pytest.mark.parametrize("batchnorm", [None, "running_var", "running_std"])
@pytest.mark.parametrize("tensor_type", ["Float", "Double", "Cuda"])
def test_loss(cli, cell, batchnorm, tensor_type):
    modules = random_modules(4, cell, batchnorm)
    Path("m.t7").write_bytes(checkpoint_bytes(["a", "[195]", "[169]", "\n"], modules, tensor_type))
    result = cli("eval", "-checkpoint", "m.t7", "-text", "-", "-json", stdin="aé\naaé".encode())
    wanted = mean_loss(modules, np.array([0, 1, 2, 3, 0, 0, 1, 2]))
    assert json.loads(result.out)["loss"] == pytest.approx(wanted, abs=1e-5)
    assert [path.name for path in Path().iterdir()] == ["m.t7"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (serialise({"weights": 1}), "lacks"),
        (checkpoint_bytes(["a"], [Module("nn.Exotic", {})]), "nn.Exotic"),
        (checkpoint_bytes(["a"], random_modules(4, "nn.LSTM", None)), "layer 0"),
        (b"".join(struct.pack("<iii", 3, index, 1) for index in range(5000)), "too deeply"),
        (struct.pack("<ii", 2, 2**31 - 1), "ends too soon"),
        (b"<html>Not found</html>", "Torch7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(cli, content, cause):
    Path("m.t7").write_bytes(content)
    message = cli.refuses("sample", "-checkpoint", "m.t7")
    assert "m.t7" in message
    assert cause in message
