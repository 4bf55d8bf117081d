"""The files of one run. Each change is ordered so that a crash at any point breaks none."""

import contextlib
import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from rnnlm import files
from rnnlm.checkpoint import RESUME_SUFFIX, Checkpoint, native
from rnnlm.errors import UserError
from rnnlm.training.history import Stats

log = logging.getLogger(__name__)

_SUFFIXES = (".json", "_stats.json", ".0")  # in the order in which they are removed


class RunFiles:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder, self._stem = Path(name).parent, Path(name).name
        self.resume_path = Path(name + RESUME_SUFFIX)
        stem = re.escape(self._stem)
        own = rf"{stem}(?:_(\d+|best)(\.json|_stats\.json|\.0)|{re.escape(RESUME_SUFFIX)})"
        self._own, self._partial = re.compile(own), re.compile(rf"\.{own}\.\d+\.partial")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when the process ends, however it ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder / f".{self._stem}.lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise UserError(
                f"another run is writing {self.name}; stop it, or change --checkpoint-name"
            ) from error
        try:
            for path in self._matching(self._partial):
                path.unlink()
            yield
        finally:
            lock.release()

    def set_aside_earlier_run(self) -> None:
        """Move an earlier run's files into a new folder. They are whole there before any goes."""
        paths = self._matching(self._own)
        if not paths:
            return
        names = (self.folder / f"{self._stem}.run{number}" for number in itertools.count(1))
        target = next(path for path in names if not path.exists())
        staging = self.folder / f".{self._stem}.moving"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        for path in paths:
            try:
                os.link(path, staging / path.name)
            except OSError:  # FAT and many network drives have no hard links
                with files.replacing(staging / path.name) as (partial,):
                    shutil.copyfile(path, partial)
        files.sync_folder(staging)
        staging.rename(target)
        files.sync_folder(self.folder)
        for path in sorted(paths, key=lambda path: (path != self.resume_path, path.suffix == ".0")):
            path.unlink()
        log.info("Moved the earlier run named %s to %s", self.name, target)

    def publish(self, epoch: int, checkpoint: Checkpoint, stats: Stats, keep: int | None) -> None:
        """Write NAME_E, and NAME_best if it is the best. Doing it twice changes nothing."""
        stem, best = f"{self.name}_{epoch}", stats.best_epoch(epoch)
        document, weights = native.encode(checkpoint)
        files.write(Path(f"{stem}.0"), weights.data)
        files.write_json(Path(f"{stem}_stats.json"), vars(stats))
        if best == epoch:
            # Until NAME_best.0 is replaced too, readers find these weights under the epoch's name.
            own = document["rnnlm"] | {"same_weights_as": f"{self._stem}_{epoch}.0"}
            files.write_json(Path(f"{self.name}_best.json"), document | {"rnnlm": own})
            files.write(Path(f"{self.name}_best.0"), weights.data)
        files.write_json(Path(f"{stem}.json"), document)
        if keep:
            for old in self._epochs():
                if old <= epoch - keep and old != best:
                    for suffix in _SUFFIXES:
                        Path(f"{self.name}_{old}{suffix}").unlink(missing_ok=True)

    def _epochs(self) -> set[int]:
        labels = (self._own.sub(r"\1", path.name) for path in self._matching(self._own))
        return {int(label) for label in labels if label.isdigit()}

    def _matching(self, pattern: re.Pattern[str]) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if pattern.fullmatch(path.name))
