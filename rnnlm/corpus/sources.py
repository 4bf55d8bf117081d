"""Where text comes from: files, folders, standard input and the built-in corpora."""

import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rnnlm import files
from rnnlm.errors import UserError

BLOCK_BYTES = 1 << 18

SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"

# Windows leaves these in folders, hidden from their owner.
_SYSTEM_FILES = {"desktop.ini", "thumbs.db", "__macosx"}


@dataclass(frozen=True)
class Source:
    name: str
    size: int | None
    open: Callable[[], Any]  # a buffered binary file
    path: Path | None = None

    @classmethod
    def of_file(cls, path: Path) -> "Source":
        return cls(str(path), path.stat().st_size, lambda: path.open("rb"), path)

    @classmethod
    def of_text(cls, name: str, text: str) -> "Source":
        content = text.encode(errors="surrogateescape")
        return cls(name, len(content), lambda: io.BytesIO(content))

    def blocks(self) -> Iterator[bytes]:
        try:
            with self.open() as file:
                # What has arrived, so that a conversation in a pipe is not kept waiting.
                while block := file.read1(BLOCK_BYTES):
                    yield block
        except OSError as error:
            raise UserError(f"cannot read {self.name}: {files.describe(error)}") from error


def find(names: Sequence[str]) -> list[Source]:
    """Sources in the order named. `-` is standard input."""
    if list(names).count("-") > 1:
        raise UserError("standard input can be read only once; give - once")
    sources = []
    for name in names:
        if name == "-":
            sources.append(Source("standard input", None, lambda: sys.stdin.buffer))
        elif Path(name).is_dir():
            paths = list(_files_below(Path(name)))
            if not paths:
                raise UserError(f"the folder {name} holds no files")
            sources += map(Source.of_file, paths)
        else:
            sources.append(Source.of_file(Path(name)))
    return sources


def _files_below(folder: Path) -> Iterator[Path]:
    """Sorted by the bytes of their names, which no locale changes. Hidden files are left out."""
    for path in sorted(folder.iterdir(), key=lambda path: os.fsencode(path.name)):
        if path.name.startswith(".") or path.name.lower() in _SYSTEM_FILES:
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _files_below(path)


def _python_docs() -> Source:
    from pydoc_data.topics import topics

    # Some topics repeat others, which would put training text into the validation split.
    paragraphs = (part for _, text in sorted(topics.items()) for part in text.split("\n\n"))
    return Source.of_text("python-docs", "\n\n".join(dict.fromkeys(paragraphs)))


def _tiny_shakespeare() -> Source:
    import pooch

    url = os.environ.get("RNNLM_SHAKESPEARE_URL", SHAKESPEARE_URL)
    pooch.get_logger().setLevel("WARNING")
    try:
        path = pooch.retrieve(
            url, f"sha256:{SHAKESPEARE_SHA256}", "tiny-shakespeare.txt", pooch.os_cache("rnnlm")
        )
    except (OSError, ValueError) as error:
        cause = type(error).__name__ if isinstance(error, OSError) else "wrong checksum"
        raise UserError(
            f"cannot download {url} ({cause}); use --input FILE or --dataset python-docs"
        ) from error
    return Source.of_file(Path(path))


BUILT_IN = {"tiny-shakespeare": _tiny_shakespeare, "python-docs": _python_docs}
