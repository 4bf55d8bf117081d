"""The layers that a new run starts with: fresh ones, or a checkpoint's on a new vocabulary."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import numpy as np

from rnnlm import checkpoint
from rnnlm.checkpoint import Checkpoint, Layer
from rnnlm.checkpoint.layers import check_size
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.errors import UserError
from rnnlm.limits import MAX_LAYERS
from rnnlm.options import flag_name
from rnnlm.training.options import TrainOptions

SIZE_FLAGS = "--hidden-dim, --embedding-dim or --num-layers"


def starting_layers(
    options: TrainOptions, given: Collection[str], vocabulary: Vocabulary
) -> tuple[list[Layer], TrainOptions]:
    """The layers, and the options completed with what `--load-model` settles."""
    if options.load_model:
        loaded = checkpoint.load(options.load_model)
        options = _adopt_shape(options, given, loaded.layers)
        layers = _on_vocabulary(loaded, vocabulary, np.random.default_rng(options.seed))
    else:
        layers = [Layer("Embedding", len(vocabulary), options.embedding_dim)]
        for _ in range(min(options.num_layers, MAX_LAYERS)):
            layers.append(Layer(options.layer_type, layers[-1].output_dim, options.hidden_dim))
        layers.append(Layer("Linear", layers[-1].output_dim, len(vocabulary)))
    if options.zoneout_depth and options.layer_type != "GRIDGRU":
        raise UserError("--zoneout-depth applies to GRIDGRU only; use --zoneout")
    layers = _regularised(layers, options)
    try:
        check_size(len(layers), sum(layer.parameter_count for layer in layers))
    except ValueError as error:
        raise UserError(f"the model is too large: {error}; lower {SIZE_FLAGS}") from error
    return layers, options


def _adopt_shape(
    options: TrainOptions, given: Collection[str], layers: Sequence[Layer]
) -> TrainOptions:
    """The checkpoint fixes the shape. Its rates hold unless a flag sets them."""
    recurrent = [layer for layer in layers if layer.is_recurrent]
    shape = {
        "layer_type": recurrent[0].kind,
        "num_layers": len(recurrent),
        "embedding_dim": layers[0].output_dim,
        "hidden_dim": recurrent[0].hidden_dim,
    }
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
    inherited = shape | {name: rate for name, rate in rates.items() if name not in given}
    return dataclasses.replace(options, **inherited)  # type: ignore[arg-type]


def _regularised(layers: Sequence[Layer], options: TrainOptions) -> list[Layer]:
    result = []
    for layer in layers:
        if layer.is_recurrent:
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
