"""Models on disk. Never imports torch."""

from pathlib import Path

from rnnlm.checkpoint import native
from rnnlm.checkpoint.layers import Checkpoint, Layer
from rnnlm.errors import UserError

__all__ = ["RESUME_SUFFIX", "Checkpoint", "Layer", "load"]

RESUME_SUFFIX = "_resume.safetensors"


def load(name: str) -> Checkpoint:
    """Open a checkpoint of rnnlm, pytorch-rnn or torch-rnn, named with or without its suffix."""
    for suffix in (".json", "", ".t7", ".safetensors"):
        path = Path(name + suffix)
        if path.suffix == ".0":
            path = path.with_suffix(".json")
        if not path.is_file():
            continue
        if path.suffix == ".t7":
            from rnnlm.checkpoint import torch_rnn

            return torch_rnn.read(path)
        if path.suffix == ".safetensors":
            from rnnlm.checkpoint import bundle

            return bundle.read(path).checkpoint
        return native.read(path)
    raise UserError(f"there is no checkpoint {name}; {_suggestion(Path(name))}")


def _suggestion(path: Path) -> str:
    folder = path if path.is_dir() else path.parent
    for pattern in ("*_best.json", f"*{RESUME_SUFFIX}", "*.0", "*.t7"):
        if found := sorted(folder.glob(pattern)):
            return f"did you mean {found[0].with_suffix('')}?"
    return "train one first, or check the path"
