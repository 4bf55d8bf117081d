"""rnnlm plot"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rnnlm.cli import flags
from rnnlm.errors import UserError
from rnnlm.options import Options, option
from rnnlm.training.plot import draw


@dataclass(frozen=True)
class PlotOptions(Options):
    """Draw the training and validation losses of one or more runs: rnnlm plot NAME ..."""

    names: tuple[str, ...] = option((), "runs, as in --checkpoint-name; the flag may be left out")
    output: str = option("", "the image: .png, .svg or .pdf (the first NAME_losses.png)")


def main(arguments: Sequence[str]) -> int:
    options = PlotOptions(**flags.parse("plot", PlotOptions, arguments, positional="names"))
    names = options.names or ("models/output",)
    output = Path(options.output or f"{names[0].removesuffix('.json')}_losses.png")
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError("--output must end in .png, .svg or .pdf")
    draw(names, output)
    print(f"Wrote {output}")
    return 0
