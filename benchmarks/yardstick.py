"""The yardstick Y: stock PyTorch doing the training step that `train.py` does.

It prints a line after each step, as `train.py` does, so that one stopwatch times both.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def layers_of(cell: str, vocabulary: int, layers: int, width: int, hidden: int) -> nn.ModuleList:
    cells = getattr(nn, cell)(width, hidden, layers)
    return nn.ModuleList([nn.Embedding(vocabulary, width), cells, nn.Linear(hidden, vocabulary)])


def trainer(model: nn.ModuleList, bf16: bool = False) -> Callable[[Tensor], float]:
    """A step on tokens of shape (2 * length + 1, rows), whose first half are the preinputs."""
    (embedding, cells, output), parameters = model, list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=0.002, weight_decay=0, fused=True)

    def step(tokens: Tensor) -> float:
        length = len(tokens) // 2
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16, cache_enabled=False):
            with torch.no_grad():
                _, state = cells(embedding(tokens[:length]))
            features, _ = cells(embedding(tokens[length:-1]), state)
            targets = tokens[length + 1 :]
            loss = functional.cross_entropy(output(features).flatten(0, 1), targets.flatten())
        loss.backward()
        nn.utils.clip_grad_value_(parameters, 5)
        optimizer.step()
        return loss.item()

    return step


def cudnn_trainer(vocabulary: int, layers: int, width: int) -> Callable[[Tensor], None]:
    """cuDNN at its best: one-layer modules in float16, and no wait for the host."""
    embedding, output = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
    cells = [nn.LSTM(width, width) for _ in range(layers)]
    parameters = list(nn.ModuleList([embedding, *cells, output]).cuda().half().parameters())
    optimizer = torch.optim.AdamW(parameters, lr=0.002, weight_decay=0, eps=1e-4, fused=True)

    def run(tokens: Tensor, before: list[Any]) -> tuple[Tensor, list[Any]]:
        x, after = embedding(tokens), []
        for cell, state in zip(cells, before, strict=True):
            x, state = cell(x, state)
            after.append(state)
        return x, after

    def step(tokens: Tensor) -> None:
        length = len(tokens) // 2
        optimizer.zero_grad()
        with torch.no_grad():
            _, state = run(tokens[:length], [None] * layers)
        logits = output(run(tokens[length:-1], state)[0]).flatten(0, 1)
        functional.cross_entropy(logits.float(), tokens[length + 1 :].flatten()).backward()
        nn.utils.clip_grad_value_(parameters, 5)
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("vocabulary", "layers", "width", "batch", "length", "steps", "bf16"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--cell", choices=["LSTM", "GRU"], required=True)
    given = parser.parse_args()
    sys.modules["triton"] = None  # where it is installed, torch.optim would load it for nothing
    model = layers_of(given.cell, given.vocabulary, given.layers, given.width, given.width)
    step = trainer(model, bool(given.bf16))
    for number in range(1, given.steps + 1):
        loss = step(torch.randint(given.vocabulary, (2 * given.length + 1, given.batch)))
        print(f"epoch 0, step {number}, loss {loss:.4f}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
