"""`--preset tuned`: flags for the corpus's size, its vocabulary, the budget and this machine.

docs/tuning.md lists the rules, and docs/figures.md the trials behind them.
"""

import dataclasses
import logging
import math
import time
from collections.abc import Collection
from typing import Any

import torch

from rnnlm.corpus.dataset import Dataset
from rnnlm.nn import cpu
from rnnlm.nn.layers import LSTM
from rnnlm.nn.placement import assign_devices
from rnnlm.options import as_flags
from rnnlm.training.architecture import fresh_layers
from rnnlm.training.options import TrainOptions

log = logging.getLogger(__name__)

DEFAULT_BUDGET = 60.0
_SET_UP_SECONDS = 3
_SHARE_IN_PRODUCTS = 0.75  # of a run's time; the rest is the optimiser, Python and validation
_FLOPS_A_WEIGHT = 6  # for each token: a multiply and an add, forward and twice backward
_TOKENS_A_WEIGHT = 6  # the ratio that gave the lowest loss for a given amount of arithmetic
_MOST_WEIGHTS_A_TOKEN = 8  # of the corpus: past that, a larger model only memorises it
_MOST_EPOCHS = 150


def apply(
    options: TrainOptions, fixed: Collection[str], dataset: Dataset, ranks: int
) -> TrainOptions:
    """Set the flags that are not `fixed`. Each rule sees the earlier ones, and the user's flags."""
    chosen: dict[str, Any] = {}

    def choose(**values: Any) -> None:
        nonlocal options
        chosen.update({name: value for name, value in values.items() if name not in fixed})
        options = dataclasses.replace(options, **chosen)

    corpus, vocabulary = len(dataset.splits["train"]), len(dataset.vocabulary)
    budget = options.time_budget or DEFAULT_BUDGET
    device = assign_devices(1, options.device or ("cpu" if options.layerdevices else None), ())[0]
    speed = _flops_a_second(device, bf16=False)
    has_bf16 = cpu.has_bf16() if device.type == "cpu" else torch.cuda.is_bf16_supported(False)
    bf16_speed = _flops_a_second(device, bf16=True) if has_bf16 else 0
    choose(
        time_budget=budget,
        layer_type="LSTM",
        **({"bf16": True} if bf16_speed > 1.2 * speed else {}),
    )
    # Ranks on CPUs often share their cores, and a model too large is the worse mistake.
    speed = max(speed, bf16_speed * options.bf16) * (1 if device.type == "cpu" else ranks)
    flops = speed * _SHARE_IN_PRODUCTS * max(budget - _SET_UP_SECONDS, budget / 4)

    choose(num_epochs=_MOST_EPOCHS, keep_last=1)

    is_cell = options.layer_type != "TRANSFORMER"
    weights = math.sqrt(flops / _FLOPS_A_WEIGHT / _TOKENS_A_WEIGHT)
    weights = min(weights, _MOST_WEIGHTS_A_TOKEN * corpus + 64 * vocabulary)
    choose(num_layers=(1 if weights < 2e5 else 2 if weights < 6e6 else 3) + (not is_cell))
    step = 16 if is_cell else math.lcm(16, 2 * options.heads)
    for width in range(max(32 // step, 1) * step, 4096 + step, step):
        choose(hidden_dim=width)
        is_one_stream = options.layer_type in ("GRIDGRU", "TRANSFORMER")
        choose(embedding_dim=width if is_one_stream else _narrow(options.hidden_dim))
        if _weights_in_products(options, vocabulary) > weights:
            break

    tokens = flops / _FLOPS_A_WEIGHT / _weights_in_products(options, vocabulary)
    epochs = min(tokens / corpus, options.num_epochs)
    tokens_a_batch = min(1500 * (flops / 1e12) ** (1 / 4), corpus / 12)
    choose(seq_length=128 if tokens_a_batch > 3500 else 64)
    choose(
        batch_size=max(
            8 * round(tokens_a_batch / options.seq_length / 8), 16 if corpus > 8000 else 4
        )
    )
    if not options.carry_state:
        choose(no_preinputs=True)

    # Rates that suit the gated cells unsettle the others, and wipe out a model that is fine-tuned.
    pace = (1 if is_cell and options.layer_type != "RNN" else 0.25) / (
        4 if options.load_model else 1
    )
    choose(optimizer="muon", schedule="linear", decay_fraction=0.7, warmup_iters=20)
    choose(muon_rate=0.04 * pace)
    choose(learning_rate=(0.02 if options.optimizer == "muon" else 0.008) * pace)

    # Noise pays only once the text is seen several times.
    doublings = math.log2(max(epochs, 1e-9) / 3)
    choose(weight_decay=_ramp(0.05 + 0.02 * doublings, 0.02, 0.1))
    if is_cell:
        choose(weight_dropout=_ramp(0.16 * doublings, 0, 0.5))
    choose(dropout=_ramp(0.1 * (doublings - (2 if is_cell else 0)), 0, 0.4))

    log.info("The preset chose: %s", as_flags(chosen))
    return options


def _narrow(width: int) -> int:
    return min(width, 64 if width <= 256 else 128)


def _ramp(value: float, low: float, high: float) -> float:
    return round(min(max(value, low), high), 2)


def _weights_in_products(options: TrainOptions, vocabulary: int) -> int:
    return sum(layer.parameter_count for layer in fresh_layers(options, vocabulary)[1:])


def _flops_a_second(device: torch.device, bf16: bool) -> float:
    """Of an LSTM's forward and backward pass, at a size that keeps the device busy."""
    for width, rows in ((192, 32), (512, 128), (1024, 512)):
        layer, x = LSTM(width, width).to(device), torch.ones(24, rows, width, device=device)
        seconds = math.inf
        for _ in range(4):
            began = time.perf_counter()
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                total = layer(x.requires_grad_())[0].sum()
            float(torch.autograd.grad(total, layer.weights[0])[0].sum())  # waits for a GPU
            seconds = min(seconds, time.perf_counter() - began)
        if seconds > 0.002:
            break
    return _FLOPS_A_WEIGHT * layer.spec.parameter_count * 24 * rows / seconds
