"""Live curves for TensorBoard."""

from pathlib import Path
from typing import Any

from rnnlm import extras
from rnnlm.errors import UserError


def check(folder: str) -> Any:
    """Fail now, if the curves could not be written later."""
    if Path(folder).is_file():
        raise UserError(f"--tensorboard takes a folder, and {folder} is a file")
    Path(folder).mkdir(parents=True, exist_ok=True)
    return extras.require("torch.utils.tensorboard", "--tensorboard")


class Board:
    """Does nothing without a folder. Steps are updates of the weights."""

    def __init__(self, folder: str | None, run_name: str, first_step: int) -> None:
        self._writer = None
        if folder:
            # Points past the last save, or of an earlier run by this name, are hidden.
            self._writer = check(folder).SummaryWriter(
                Path(folder, Path(run_name).name), purge_step=first_step + 1, flush_secs=5
            )

    def add(self, step: int, **values: float) -> None:
        if self._writer:
            for name, value in values.items():
                self._writer.add_scalar(name.replace("_", "/", 1), value, step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
