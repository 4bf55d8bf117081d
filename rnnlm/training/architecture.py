"""The layers that a new run starts with: fresh ones, or a checkpoint's on a new vocabulary."""

import dataclasses
import logging
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rnnlm import checkpoint
from rnnlm.checkpoint import Checkpoint, Layer
from rnnlm.checkpoint.layers import check_attention, check_size
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.errors import UserError
from rnnlm.limits import MAX_LAYERS
from rnnlm.options import flag_name
from rnnlm.training.options import TrainOptions

log = logging.getLogger(__name__)

SIZE_FLAGS = "--hidden-dim, --embedding-dim or --num-layers"


def load_model(
    options: TrainOptions, given: Collection[str]
) -> tuple[Checkpoint | None, dict[str, Any]]:
    """The `--load-model` checkpoint, and the options that it settles."""
    if not options.load_model:
        return None, {}
    loaded = checkpoint.load(options.load_model)
    return loaded, _inherited(options, given, loaded.layers)


def starting_layers(
    options: TrainOptions, loaded: Checkpoint | None, vocabulary: Vocabulary
) -> list[Layer]:
    if loaded:
        layers = _on_vocabulary(loaded, vocabulary, np.random.default_rng(options.seed))
    else:
        layers = fresh_layers(options, len(vocabulary))
    _check_applicable(options)
    layers = _regularised(layers, options)
    try:
        check_size(len(layers), sum(layer.parameter_count for layer in layers))
    except ValueError as error:
        raise UserError(f"the model is too large: {error}; lower {SIZE_FLAGS}") from error
    return layers


def fresh_layers(options: TrainOptions, vocabulary_size: int) -> list[Layer]:
    layers = [Layer("Embedding", vocabulary_size, options.embedding_dim)]
    for _ in range(min(options.num_layers, MAX_LAYERS)):
        layers.append(Layer(options.layer_type, layers[-1].output_dim, options.hidden_dim))
    width = layers[-1].output_dim
    if options.layer_type == "TRANSFORMER":
        context = options.context or options.seq_length
        block = dataclasses.replace(layers[1], heads=options.heads, context=context)
        try:
            check_attention(block)
        except ValueError as error:
            raise UserError(f"{error}; change --heads, --embedding-dim or --context") from error
        layers[1:] = [*[block] * (len(layers) - 1), Layer("LayerNorm", width, width)]
    return [*layers, Layer("Linear", width, vocabulary_size)]


def _check_applicable(options: TrainOptions) -> None:
    is_cell = options.layer_type != "TRANSFORMER"
    applies = {
        "zoneout": is_cell, "weight_dropout": is_cell, "context": not is_cell,
        "zoneout_depth": options.layer_type == "GRIDGRU",
    }  # fmt: skip
    for name, is_applicable in applies.items():
        if getattr(options, name) and not is_applicable:
            raise UserError(f"{flag_name(name)} means nothing to a {options.layer_type}; drop it")


def _inherited(
    options: TrainOptions, given: Collection[str], layers: Sequence[Layer]
) -> dict[str, Any]:
    """The checkpoint fixes the shape. Its rates hold unless a flag sets them."""
    recurrent = [layer for layer in layers if layer.has_state]
    shape = {
        "layer_type": recurrent[0].kind,
        "num_layers": len(recurrent),
        "embedding_dim": layers[0].output_dim,
        "hidden_dim": recurrent[0].hidden_dim,
    }
    if recurrent[0].kind == "TRANSFORMER":
        shape |= {"heads": recurrent[0].heads, "context": recurrent[0].context}
    for name, value in shape.items():
        if name in given and getattr(options, name) != value:
            raise UserError(
                f"{flag_name(name)} is {value} in {options.load_model} and cannot change; "
                "drop the flag"
            )
    rates = {
        "zoneout": recurrent[0].rate,
        "zoneout_depth": recurrent[0].depth_rate,
        "dropout": next((layer.rate for layer in layers if layer.kind == "Dropout"), 0.0),
    }
    return shape | {name: rate for name, rate in rates.items() if name not in given}


def _regularised(layers: Sequence[Layer], options: TrainOptions) -> list[Layer]:
    result = []
    for layer in layers:
        if layer.has_state:
            rates = {"rate": options.zoneout, "depth_rate": options.zoneout_depth}
            result.append(dataclasses.replace(layer, **rates))  # type: ignore[arg-type]
            if options.dropout:
                result.append(Layer("Dropout", layer.output_dim, layer.output_dim, options.dropout))
        elif layer.kind != "Dropout":
            result.append(layer)
    return result


def _on_vocabulary(
    loaded: Checkpoint, vocabulary: Vocabulary, random: np.random.Generator
) -> list[Layer]:
    """Kept tokens keep their rows. New ones share the odds of one average token between them."""
    embedding, *middle, output = loaded.layers
    old_ids = loaded.vocabulary.ids()
    source = np.array([old_ids.get(token, -1) for token in vocabulary.tokens])
    is_new = source < 0
    new_count = int(is_new.sum())

    kept = len(source) - new_count
    log.info("Kept %d tokens, added %d and dropped %d", kept, new_count, len(old_ids) - kept)
    if loaded.vocabulary.settings.tokens != vocabulary.settings.tokens:
        log.warning(
            "The model's tokens are %s and the dataset's are %s, so few may match; to keep them "
            "all, preprocess with --input-json and the model's JSON file",
            loaded.vocabulary.settings.tokens, vocabulary.settings.tokens,
        )  # fmt: skip

    old_vectors = embedding.tensors["weight"]
    vectors = old_vectors[source]
    vectors[is_new] = random.normal(0, old_vectors.std(), (new_count, embedding.output_dim))
    tensors = {name: tensor[source] for name, tensor in output.tensors.items()}
    tensors["weight"][is_new] = output.tensors["weight"].mean(0)
    tensors["bias"][is_new] = output.tensors["bias"].mean() - math.log(max(new_count, 1))
    return [
        dataclasses.replace(embedding, input_dim=len(vocabulary), tensors={"weight": vectors}),
        *middle,
        dataclasses.replace(output, hidden_dim=len(vocabulary), tensors=tensors),
    ]
