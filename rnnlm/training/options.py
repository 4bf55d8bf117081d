"""The flags of `train`."""

from dataclasses import dataclass

from rnnlm.checkpoint.layers import STATEFUL_KINDS
from rnnlm.errors import UserError
from rnnlm.options import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    SEED,
    SHARE,
    EngineOptions,
    Rule,
    one_of,
    option,
)

_FACTOR = Rule(lambda value: 0 <= value <= 2, "from 0 to 2")
_CLIP = Rule(lambda value: 0 <= value <= 1e30, "from 0 to 1e30")


def _epoch_list(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(",") if part.strip())


@dataclass(frozen=True)
class TrainOptions(EngineOptions):
    """Train a model on a dataset."""

    preset: str | None = option(None, "choose the flags not given, for the time", one_of("tuned"))
    time_budget: float | None = option(None, "seconds in which the run ends", POSITIVE)

    input_h5: str = option("data/tiny-shakespeare.h5", "the dataset")
    input_json: str | None = option(None, "its vocabulary (beside the HDF5 file)")
    batch_size: int = option(64, "rows in a batch", POSITIVE)
    seq_length: int = option(64, "tokens in a row", POSITIVE)
    no_offset: bool = option(False, "do not shift the windows by half in odd epochs")
    use_masks: bool = option(False, "weigh the loss by the dataset's masks")
    double_seq_on: tuple[int, ...] = option(
        (), "epochs, such as 10,20, at which the length doubles and the batch halves",
        NOT_NEGATIVE, parse=_epoch_list,
    )  # fmt: skip
    max_batches: int | None = option(None, "steps in an epoch, at most", NOT_NEGATIVE)
    max_batches_val: int | None = option(None, "batches to validate on, at most", NOT_NEGATIVE)
    num_epochs: int = option(50, "passes over the text", POSITIVE, aliases=["max_epochs"])
    carry_state: bool = option(False, "carry the state along contiguous rows; no preinputs")
    no_preinputs: bool = option(False, "start each window from a zero state")

    layer_type: str = option(
        "GRIDGRU", "the cell", one_of(*STATEFUL_KINDS), aliases=["model_type"], parse=str.upper
    )
    num_layers: int = option(2, "recurrent layers", POSITIVE)
    embedding_dim: int = option(128, "width of a token", POSITIVE, aliases=["wordvec_size"])
    hidden_dim: int = option(128, "width of the state", POSITIVE, aliases=["rnn_size"])
    zoneout: float = option(0.0, "chance that a unit keeps its old state", FRACTION)
    zoneout_depth: float = option(0.0, "the same along GRIDGRU's depth", FRACTION)
    dropout: float = option(0.0, "rate of dropout after each recurrent layer", FRACTION)
    weight_dropout: float = option(0.0, "rate of dropout on the recurrent weights", FRACTION)
    heads: int = option(4, "a Transformer's attention heads", POSITIVE)
    context: int | None = option(None, "earlier tokens that it sees (--seq-length)", POSITIVE)
    load_model: str | None = option(
        None, "start from this checkpoint's weights", aliases=["init_from"]
    )

    optimizer: str = option(
        "adamw", "for the hidden layers' matrices", one_of("adamw", "muon"), parse=str.lower
    )
    learning_rate: float = option(0.002, "AdamW's rate", NOT_NEGATIVE)
    muon_rate: float = option(0.02, "Muon's rate", NOT_NEGATIVE)
    schedule: str = option("step", "how the rates fall", one_of("step", "linear", "cosine"))
    decay_fraction: float = option(1.0, "the last share of the run, in which they fall", SHARE)
    lrdecay_every: int = option(5, "epochs between decays", POSITIVE, aliases=["lr_decay_every"])
    lrdecay_factor: float = option(
        0.5, "what a decay multiplies the rate by", _FACTOR, aliases=["lr_decay_factor"]
    )
    grad_clip: float = option(5.0, "limit on each gradient value; 0 is none", _CLIP)
    clip_norm: float = option(0.0, "limit on the norm of all gradients; 0 is none", _CLIP)
    accumulate: int = option(1, "batches whose gradients make one step", POSITIVE)
    warmup_iters: int = option(50, "steps in which the rate rises from a tenth", NOT_NEGATIVE)
    weight_decay: float = option(0.0, "decoupled decay; biases have none", NOT_NEGATIVE)

    checkpoint_name: str = option("models/output", "the start of this run's file names")
    resume: bool = option(False, "continue the run named by --checkpoint-name")
    checkpoint_every: int = option(
        0, "also save resume state every so many steps, besides every 3 minutes", NOT_NEGATIVE
    )
    keep_last: int | None = option(None, "keep only this many epochs, and the best", POSITIVE)
    patience: int | None = option(None, "stop after this many epochs with no new best", POSITIVE)
    device: str | None = option(None, "such as cpu or cuda:0 (a GPU if there is one)")
    layerdevices: tuple[str, ...] = option((), "START,END,DEVICE for ranges of layers")
    swapoutlayers: tuple[int, ...] = option((), "layers whose activations wait in host memory")
    bf16: bool = option(False, "multiply in bfloat16; weights stay float32")
    print_every: int = option(1, "steps between lines in a pipe; 0 is none", NOT_NEGATIVE)
    tensorboard: str | None = option(None, "log the curves to this folder")
    seed: int | None = option(None, "makes the run repeatable (drawn at random)", SEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.carry_state and self.no_preinputs:
            raise UserError("give --carry-state or --no-preinputs, not both")
        if self.checkpoint_name.replace("\\", "/").rpartition("/")[2] in ("", ".", ".."):
            raise UserError(
                "--checkpoint-name needs a name after the folder, such as models/output"
            )


# These do not change what a run computes, so a resumed run may set them anew.
CHANGEABLE = frozenset({
    "input_h5", "input_json", "num_epochs", "checkpoint_name", "resume", "checkpoint_every",
    "keep_last", "patience", "device", "layerdevices", "swapoutlayers", "backend", "threads",
    "print_every", "tensorboard",
})  # fmt: skip
