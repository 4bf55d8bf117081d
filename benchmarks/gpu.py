"""Whole training steps on a GPU, beside the reference loop and cuDNN. `make gpu-check` runs it."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import rnnlm
from benchmarks import yardstick
from benchmarks.cliffs import our_step
from rnnlm.gpu.graph import WARM_UP_CALLS

VOCABULARY = 65
_SECONDS_A_SIDE = 0.3


def seconds_a_step(step: Callable[[], object]) -> float:
    for _ in range(WARM_UP_CALLS + 1):
        step()
    torch.cuda.synchronize()
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < _SECONDS_A_SIDE and steps < 200:
        step()
        steps += 1
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps


def compare(cell: str, layers: int, width: int, rows: int, length: int) -> list[str]:
    """rnnlm and the reference loop in bfloat16, and cuDNN in float16."""
    tokens = torch.randint(VOCABULARY, (2 * length + 1, rows))
    flags: dict[str, Any] = {
        "layer_type": cell, "num_layers": layers, "embedding_dim": width, "hidden_dim": width,
        "bf16": True, "device": "cuda:0",
    }  # fmt: skip
    ours = seconds_a_step(our_step(tokens, VOCABULARY, backend="triton", **flags))
    if cell == "LSTM":
        step, on_gpu = yardstick.cudnn_trainer(VOCABULARY, layers, width), tokens.cuda()
        peers = {"cuDNN": seconds_a_step(lambda: step(on_gpu))}
    else:
        flags["backend"] = "reference"
        peers = {
            name: seconds_a_step(our_step(tokens, VOCABULARY, replays=replays, **flags))
            for name, replays in (("the eager loop", False), ("the graphed loop", True))
        }
    ratios = [f"{seconds / ours:.2f} x {name}" for name, seconds in peers.items()]
    work = f"{cell}, {layers} x {width}, {rows} rows of {length}"
    return [work, f"{rows * length / ours:,.0f}", "; ".join(ratios)]


def preset_loss(corpus: Path) -> float:
    """Of the second of two runs, so that the kernels are compiled."""
    text = corpus.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            model = rnnlm.train(
                corpus, test_frac=0, preset="tuned", time_budget=5, backend="triton",
                checkpoint_name=f"{folder}/run",
            )  # fmt: skip
    return model.score(text[-(len(text) // 10) :]).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", type=Path, help="a corpus for the 5 s preset, in UTF-8")
    parser.add_argument("--seconds", type=float, default=200, help="start no case after this")
    options, began = parser.parse_args(), time.monotonic()
    print(
        f"{torch.cuda.get_device_name()}\n\n| Work | Tokens a second | Ratio |\n"
        + "| --- " * 3
        + "|"
    )
    batches, sizes = ((64, 64), (128, 256)), ((2, 128), (3, 512), (3, 1024))
    for batch, size, cell in itertools.product(batches, sizes, ("GRIDGRU", "GRU", "LSTM")):
        is_late = time.monotonic() - began > options.seconds
        cells = (
            [f"{cell}, {size}, {batch}", "", "no time left"]
            if is_late
            else compare(cell, *size, *batch)
        )
        print("|", " | ".join(cells), "|", flush=True)
    if options.input:
        print(f"\n--preset tuned --time-budget 5: {preset_loss(options.input):.4f}")


if __name__ == "__main__":
    main()
