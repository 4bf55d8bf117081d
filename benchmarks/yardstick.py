"""The yardstick Y: stock PyTorch doing the training step that `train.py` does, in float32.

It prints a line after each step, as `train.py` does, so that one stopwatch times both.
"""

import argparse
import sys

import torch
from torch import nn
from torch.nn import functional


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("vocabulary", "layers", "width", "batch", "length", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()

    embedding = nn.Embedding(options.vocabulary, options.width)
    cells = nn.LSTM(options.width, options.width, options.layers)
    output = nn.Linear(options.width, options.vocabulary)
    parameters = [*embedding.parameters(), *cells.parameters(), *output.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=0.002, weight_decay=0, fused=True)

    for step in range(options.steps):
        tokens = torch.randint(options.vocabulary, (2 * options.length + 1, options.batch))
        optimizer.zero_grad()
        with torch.no_grad():
            _, state = cells(embedding(tokens[: options.length]))
        features, _ = cells(embedding(tokens[options.length : -1]), state)
        targets = tokens[options.length + 1 :]
        loss = functional.cross_entropy(output(features).flatten(0, 1), targets.flatten())
        loss.backward()
        nn.utils.clip_grad_value_(parameters, 5)
        optimizer.step()
        print(f"epoch 0, step {step + 1}, loss {loss.item():.4f}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
