"""The processes that `torchrun` starts for one run. All must make the same calls, in order."""

import contextlib
import datetime
import gc
import importlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from rnnlm.errors import UserError

# A machine that vanishes closes no connection. The longest honest wait is for a checkpoint.
_PATIENCE = datetime.timedelta(minutes=5)


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader prints, and writes files."""
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This rank's part of so many things. It may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def total(self, tensor: Tensor) -> Tensor:
        """Summed in place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def most(self, value: float) -> float:
        if self.size == 1:
            return value
        values = torch.tensor(value, dtype=torch.float64)
        distributed.all_reduce(values, distributed.ReduceOp.MAX)
        return values.item()

    def leaders(self, content: bytes) -> bytes:
        """The leader's bytes. PyTorch's way to send an object is a pickle."""
        if self.size == 1:
            return content
        size = round(self.most(len(content) * self.leads))
        buffer = bytearray(content if self.leads else size)
        if size:
            distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
        return bytes(buffer)


ALONE = Team()


@contextlib.contextmanager
def joined(uses_gpus: bool) -> Iterator[Team]:
    """The team that `torchrun` has described in the environment, if it has."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        yield ALONE
        return
    backend = "gloo"
    if uses_gpus and torch.cuda.is_available():
        if int(os.environ["LOCAL_WORLD_SIZE"]) > (count := torch.cuda.device_count()):
            raise UserError(
                f"each rank needs a GPU; lower --nproc-per-node to {count}, or give --device cpu"
            )
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        backend = "cpu:gloo,cuda:nccl" if distributed.is_nccl_available() else backend
    # DistributedDataParallel loads this, whose default arguments would hold the group for ever.
    importlib.import_module("torch.distributed.nn")
    try:
        distributed.init_process_group(backend, timeout=_PATIENCE)
        team = Team(distributed.get_rank(), distributed.get_world_size())
        if not team.leads:
            logging.getLogger("rnnlm").setLevel(logging.ERROR)
        yield team
        team.most(0)  # or a quick rank's exit would break the others' last exchange
        # A DistributedDataParallel in a cycle would keep the group's threads alive into the
        # interpreter's shutdown, where one that frees a tensor aborts the process.
        gc.collect()
        distributed.destroy_process_group()
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or re.search("gloo|NCCL", str(error))):
            raise
        raise UserError(
            f"another rank has stopped or cannot be reached ({_cause(error)}); "
            "see its error, and --resume if the run had been saved"
        ) from error


def _cause(error: RuntimeError) -> str:
    """Its first sentence, without the place in PyTorch's source."""
    return re.sub(r"^\[.*?\] ", "", str(error)).splitlines()[0].partition(". ")[0]
