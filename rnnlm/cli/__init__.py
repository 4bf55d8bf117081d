"""The command line. Each command's module has `main(arguments) -> exit status`."""

import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import TextIO

from rnnlm import __version__, files
from rnnlm.errors import UserError, is_out_of_memory

COMMANDS = {
    "preprocess": "turn text into a dataset",
    "train": "train a model on a dataset",
    "sample": "write text with a model",
    "chat": "talk with a model, line by line",
    "eval": "measure how well a model predicts a text",
    "novelty": "measure how much of a sample is not copied from a corpus",
    "serve": "answer HTTP requests with a model",
    "export": "write a model as ONNX",
    "plot": "draw the losses of runs",
    "sweep": "compare training flags, by grid or search",
}

_INTERRUPTED, _BROKEN_PIPE = 130, 141


class _ErrorStream(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        wipe_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
        try:
            print(wipe_bar + record.getMessage(), file=sys.stderr, flush=True)
        except OSError:  # a closed terminal or pipe must not end a run
            discard(sys.stderr)


def discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    logger = logging.getLogger("rnnlm")
    logger.handlers, logger.propagate = [_ErrorStream()], False
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        status = _dispatch(command, rest)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        discard(sys.stdout)
        return _BROKEN_PIPE
    except UserError as error:
        message = str(error)
    except OSError as error:
        message = (f"{error.filename}: " if error.filename else "") + files.describe(error)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        message = "out of memory on this --device"
    logger.error("error: %s", " ".join(message.splitlines()))
    return 1


def _dispatch(command: str, arguments: Sequence[str]) -> int:
    if command in COMMANDS:
        return int(importlib.import_module(f"rnnlm.cli.{command}").main(arguments))
    if command.lstrip("-") == "version":
        print(f"rnnlm {__version__}")
    elif command.lstrip("-") in ("h", "help"):
        print("usage: rnnlm COMMAND [flags]   (each command has --help)\n")
        print("\n".join(f"  {name:12}{purpose}" for name, purpose in COMMANDS.items()))
    else:
        raise UserError(f"there is no command {command!r}; choose from {', '.join(COMMANDS)}")
    return 0
