"""rnnlm export"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rnnlm import checkpoint, extras, files
from rnnlm.cli import flags
from rnnlm.cli.model_options import CheckpointOptions
from rnnlm.errors import UserError
from rnnlm.options import option


@dataclass(frozen=True)
class ExportOptions(CheckpointOptions):
    """Write a model as ONNX, with its state as input and output, and its vocabulary inside."""

    output: str | None = option(None, "the .onnx file to write (beside the checkpoint)")


def main(arguments: Sequence[str]) -> int:
    options = ExportOptions(**flags.parse("export", ExportOptions, arguments))
    name = Path(options.checkpoint)
    stem = name.with_suffix("") if name.suffix in (".json", ".0", ".t7", ".safetensors") else name
    path = Path(options.output or f"{stem}.onnx")
    if path.suffix != ".onnx":  # so that it can never replace a checkpoint or a corpus
        raise UserError(f"--output must end in .onnx, not {path.name}")
    loaded = checkpoint.load(options.checkpoint)
    extras.require("onnx", "export")
    from rnnlm.checkpoint.onnx_export import to_onnx

    content = to_onnx(loaded).SerializeToString()
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, content)
    print(f"Wrote {path}")
    return 0
