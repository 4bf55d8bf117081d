"""rnnlm serve"""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rnnlm import extras
from rnnlm.cli import flags
from rnnlm.cli.model_options import ModelOptions
from rnnlm.options import Rule, option
from rnnlm.server.access import Access


@dataclass(frozen=True)
class ServeOptions(ModelOptions):
    """Answer pytorch-rnn's /put and /get, and show a page at /."""

    port: int = option(7880, "0 is any free one", Rule(lambda n: 0 <= n < 2**16, "from 0 to 65535"))
    host: str = option("127.0.0.1", "the address to listen on; any other needs a token")
    token: str | None = option(None, "what clients must send; RNNLM_TOKEN keeps it out of ps")
    allow_host: tuple[str, ...] = option((), "more names by which clients reach this machine")
    store: str | None = option(None, "the conversations' SQLite file (beside the checkpoint)")


def main(arguments: Sequence[str]) -> int:
    options = ServeOptions(**flags.parse("serve", ServeOptions, arguments))
    token = os.environ.get("RNNLM_TOKEN") if options.token is None else options.token
    access = Access(options.host, token, options.allow_host)
    extras.require("aiohttp", "serve")
    from rnnlm.kernels.driver import available_threads
    from rnnlm.server import app
    from rnnlm.server.store import Store, model_checksum

    # One core is left for HTTP: a thread that shared it would hold up all the others.
    threads = options.threads or max(available_threads() - 1, 1)
    model = dataclasses.replace(options, threads=threads).open_model()
    checksum = model_checksum(model.checkpoint)
    beside = Path(options.checkpoint).with_name(f"conversations-{checksum[:12]}.sqlite")
    path = Path(options.store or beside)
    with contextlib.closing(Store(path, model.checkpoint, checksum)) as store:
        model.generate(length=1)  # compiles the kernels before the first request
        asyncio.run(app.serve(model, store, access, options.host, options.port))
    return 0
