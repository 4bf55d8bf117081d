"""Each key's context, in SQLite."""

import collections
import hashlib
import os
import sqlite3
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rnnlm import files
from rnnlm.checkpoint import Checkpoint
from rnnlm.errors import UserError
from rnnlm.generation.engine import state_size
from rnnlm.generation.stream import Context
from rnnlm.limits import MAX_OPEN_REQUESTS

FORMAT_VERSION = 1

_APPLICATION_ID = int.from_bytes(b"rnlm")
_RECENT_BYTES = 32 << 20
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    "CREATE TABLE model (sha256 TEXT NOT NULL)",
    "CREATE TABLE states (key TEXT PRIMARY KEY, state BLOB, last_token INTEGER, tail BLOB)",
)


def model_checksum(checkpoint: Checkpoint) -> str:
    """Of all that gives a state its meaning. Stores hold it, so it must never change."""
    layers = [layer for layer in checkpoint.layers if layer.shapes]
    shapes = [
        [each.kind, each.input_dim, each.hidden_dim, each.heads, each.context,
         float(each.rate), float(each.depth_rate)]
        for each in layers
    ]  # fmt: skip
    tokens = [token.hex() for token in checkpoint.vocabulary.tokens]
    digest = hashlib.sha256(files.json_digest([shapes, tokens]).encode())
    for layer in layers:
        for name in layer.shapes:
            digest.update(np.ascontiguousarray(layer.tensors[name], "<f4").data)
    return digest.hexdigest()


class Store:
    """For one thread at a time. It locks its file until it is closed."""

    def __init__(self, path: Path, checkpoint: Checkpoint, checksum: str) -> None:
        self.path, self._tokens = path, len(checkpoint.vocabulary)
        self._state_bytes = 4 * state_size(checkpoint.layers)
        # Each query hands the interpreter to the event loop and waits to get it back.
        self._recent: collections.OrderedDict[str, Context] = collections.OrderedDict()
        self._most_recent = min(_RECENT_BYTES // self._state_bytes, 2 * MAX_OPEN_REQUESTS)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        try:
            self._db = sqlite3.connect(path.resolve(), timeout=0, check_same_thread=False)
        except sqlite3.Error as error:
            raise UserError(f"cannot open {path} ({error}); choose another --store") from error
        try:
            self._prepare(checksum)
        except (sqlite3.Error, UserError) as error:
            self._db.close()
            is_busy = getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY"
            cause = "another server is using it" if is_busy else error
            raise UserError(f"cannot use {path}: {cause}; choose another --store") from error

    def _prepare(self, checksum: str) -> None:
        execute = self._db.execute
        execute("PRAGMA locking_mode = EXCLUSIVE")
        with self._db:
            execute("BEGIN EXCLUSIVE")
            if not execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in _SCHEMA:
                    execute(statement)
                execute("INSERT INTO model VALUES (?)", [checksum])
        if execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise UserError("it is another program's database")
        if execute("PRAGMA user_version").fetchone() != (FORMAT_VERSION,):
            raise UserError("a later rnnlm wrote it")
        if execute("SELECT sha256 FROM model").fetchall() != [(checksum,)]:
            raise UserError("its states belong to another model")
        # A commit then outlives the process at once, and a power cut after the next sync.
        execute("PRAGMA journal_mode = WAL")
        execute("PRAGMA synchronous = NORMAL")

    def get(self, key: str) -> Context | None:
        if key in self._recent:
            return self._recent[key]
        query = "SELECT state, last_token, tail FROM states WHERE key = ?"
        if not (row := self._db.execute(query, [key]).fetchone()):
            return None
        state, last, tail = row
        is_typed = list(map(type, row)) == [bytes, int, bytes]
        if not (is_typed and len(state) == self._state_bytes and 0 <= last < self._tokens):
            raise sqlite3.DatabaseError("this key's state is damaged")
        return Context(np.frombuffer(state, "<f4"), last, tail)

    def put(self, contexts: Mapping[str, Context], sync: bool) -> None:
        """All or nothing. With `sync` they are on the disk when this returns."""
        rows = [(key, s.astype("<f4").tobytes(), *rest) for key, (s, *rest) in contexts.items()]
        if sync:
            self._db.execute("PRAGMA synchronous = FULL")
        try:
            with self._db:
                self._db.executemany(
                    "INSERT INTO states VALUES (?, ?, ?, ?) ON CONFLICT (key) DO UPDATE "
                    "SET state = excluded.state, last_token = excluded.last_token, "
                    "tail = excluded.tail",
                    rows,
                )
            for key, context in contexts.items():
                self._recent[key] = context
                self._recent.move_to_end(key)
            while len(self._recent) > self._most_recent:
                self._recent.popitem(last=False)
        finally:
            if sync:
                self._db.execute("PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        self._db.close()
