"""A damaged file gets one line that names it. With a checksum, it never gives another result."""

import random
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

from rnnlm import files
from tests.support import arrays_of, edit_json, read_json, write_dataset
from tests.t7_writer import checkpoint_bytes, random_modules

SAMPLE = "sample", "--length", 20, "--seed", 1, "--checkpoint"
DATASET = "data/tiny-shakespeare"


def damaged_copies(content, count):
    chance = random.Random(0)
    yield b""
    for _ in range(count):
        at, copy = chance.randrange(len(content)), bytearray(content)
        # Structure is mostly near the start of a file.
        at = chance.choice([at, at % 1500])
        match chance.randrange(5):
            case 0:
                del copy[at:]
            case 1:
                copy[at] ^= 1 << chance.randrange(8)
            case 2:
                copy[at : at + 4] = chance.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)])
            case 3:
                copy[at:at] = chance.choice([b"9999999999", b"-", b"e99", b".5"])
            case 4:
                del copy[at : at + chance.randint(1, 20)]
        yield bytes(copy)


@pytest.fixture
def all_files(trained):
    Path("foreign.0").write_bytes(Path("models/output_0.0").read_bytes())
    Path("foreign.json").write_bytes(Path("models/output_0.json").read_bytes())
    edit_json("foreign.json", lambda document: document.pop("rnnlm"))
    write_dataset("plain", read_json(f"{DATASET}.json")["idx_to_token"], **arrays_of())
    modules = random_modules(3, "nn.LSTM", "running_var")
    Path("old.t7").write_bytes(checkpoint_bytes(list("abc"), modules))
    return trained


@pytest.mark.parametrize(
    ("name", "command", "has_checksum"),
    [
        ("models/output_0.json", [*SAMPLE, "models/output_0"], True),
        ("models/output_0.0", [*SAMPLE, "models/output_0"], True),
        ("models/output_resume.safetensors", [*SAMPLE, "models/output_resume"], True),
        ("models/output_resume.safetensors", ["train", "--resume"], True),
        (f"{DATASET}.h5", ["eval"], True),
        (f"{DATASET}.json", ["eval"], True),
        ("foreign.json", [*SAMPLE, "foreign"], False),
        ("foreign.0", [*SAMPLE, "foreign"], False),
        ("plain.h5", ["eval", "--input-h5", "plain.h5"], False),
        ("old.t7", [*SAMPLE, "old.t7"], False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cut_off_and_altered(all_files, name, command, has_checksum):
    path, wanted, refused = Path(name), all_files(*command).raw, 0
    tracemalloc.start()
    try:
        for content in damaged_copies(path.read_bytes(), 150):
            path.write_bytes(content)
            result = all_files.attempt(*command)
            if result.status:
                refused += 1
                assert result.err.count("\n") == 1
                assert path.stem in result.err
            elif has_checksum:
                assert result.raw == wanted
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    assert refused > 25


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d["layers"][1]["weight"].update(offset=10**9), "beyond"),
        (lambda d: d["layers"][1]["weight"].update(stride=[-1, 1]), "impossible"),
        (lambda d: d["layers"][0]["weight"].update(size=[10**9, 10**9], stride=[0, 0]), "beyond"),
        (lambda d: d["layers"][1].update(hidden_dim=21), "does not fit"),
        (lambda d: d["layers"][1].update(type="Transformer9"), "Transformer9"),
        (lambda d: d["layers"][1].update(zoneout_p=2), "rate"),
        (lambda d: d["layers"].pop(), "linear output"),
        (lambda d: d.update(layers=d["layers"] * 300), "limit of 1,000 layers"),
        (lambda d: d["idx_to_token"].pop(), "layer 0"),
        (lambda d: d["idx_to_token"].append("t"), "twice"),
        (lambda d: d["idx_to_token"].append("t" * 2000), "1024 bytes"),
        (lambda d: d.update(idx_to_token=["a"] * 1_200_001), "limit of 1,200,000"),
        (lambda d: d.update(rnnlm={"format_version": 99}), "upgrade"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_edits_are_named(all_files, change, cause):
    edit_json("foreign.json", change)
    message = all_files.refuses(*SAMPLE, "foreign")
    assert "foreign.json" in message
    assert cause in message


def test_other_faults(all_files, monkeypatch):
    edit_json("models/output_0.json", lambda document: document["idx_to_token"].reverse())
    assert "edited" in all_files.refuses(*SAMPLE, "models/output_0")
    assert "not a checkpoint" in all_files.refuses(*SAMPLE, f"{DATASET}.json")
    (np.fromfile("foreign.0", "<f4") * np.nan).tofile("foreign.0")
    assert "NaN" in all_files.refuses(*SAMPLE, "foreign")
    Path("foreign.0").unlink()
    assert "foreign.0 is missing" in all_files.refuses(*SAMPLE, "foreign")
    Path("foreign.json").write_text("[" * 100_000)
    assert "not valid JSON" in all_files.refuses(*SAMPLE, "foreign")
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 1000)
    assert "over the limit" in all_files.refuses(*SAMPLE, "foreign")


def test_a_dataset_cannot_claim_to_be_huge(cli):
    write_dataset("d", ["a"])
    with h5py.File("d.h5", "w") as file:
        file.create_dataset("train", (10**15,), "u1", chunks=(1000,), compression="gzip")
    assert "larger than the file" in cli.refuses("train", "--input-h5", "d.h5")
