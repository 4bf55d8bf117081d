"""The flags that every command which runs a trained model shares."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rnnlm.checkpoint import Checkpoint
from rnnlm.corpus.text import ENCODING
from rnnlm.options import THREADS, Options, one_of, option

if TYPE_CHECKING:
    from rnnlm.generation.engine import Engine


@dataclass(frozen=True)
class ModelOptions(Options):
    checkpoint: str = option("models/output_best", "the model: rnnlm's, pytorch-rnn's or a .t7")
    device: str = option("cpu", "such as cpu or cuda:0")
    backend: str = option("auto", "the fastest path, or plain PyTorch", one_of("auto", "reference"))
    threads: int | None = option(None, "CPU threads (one a core)", THREADS)
    encoding: str = option("utf-8", "for text files with no byte-order mark", ENCODING)
    skip_unknown: bool = option(False, "skip characters that the model has never seen")

    def open_engine(self, checkpoint: Checkpoint) -> "Engine":
        from rnnlm.generation.engine import (
            open_engine,
        )  # late, so that mistakes are refused at once

        return open_engine(checkpoint.layers, self.device, self.backend, self.threads)
