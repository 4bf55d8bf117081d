"""Crashes training runs, and checks that each leaves whole checkpoints and resumes exactly.

    python -m tests.crashes kill       SIGKILL at each write, link, rename, removal and sync
    python -m tests.crashes fail       a full disk at each of them
    python -m tests.crashes random N   N times SIGKILL at a random moment

Each run is the real `train` command in a forked process, which spares it the import of torch.
"""

import errno
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from rnnlm import checkpoint
from rnnlm.cli import main as rnnlm
from tests.support import TINY, prose, stats_of

TRAIN = [
    "train", *TINY, "--num-epochs", "3", "--max-batches", "3", "--checkpoint-every", "5",
    "--keep-last", "1", "--carry-state", "--dropout", "0.1", "--double-seq-on", "1",
]  # fmt: skip
LARGER = ["--hidden-dim", "96", "--max-batches", "8", "--checkpoint-every", "2", "--threads", "2"]


def silence():
    for stream in (1, 2):
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)


def start(arguments, prepare=lambda: None):
    if process := os.fork():
        return process
    status = 99
    try:
        silence()
        prepare()
        status = rnnlm(arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def finish(process):
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def sabotage(point, mode):
    counter = itertools.count()

    def wrap(owner, name):
        real = getattr(owner, name)

        def operation(*arguments, **settings):
            if next(counter) != point:
                return real(*arguments, **settings)
            os.mkdir("struck")
            if name == "write_bytes":
                real(arguments[0], bytes(arguments[1])[:100])
            if mode == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        setattr(owner, name, operation)

    wrap(Path, "write_bytes")
    for name in ("fsync", "replace", "rename", "link", "unlink"):
        wrap(os, name)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("output_*")}


def check_and_resume(train, earlier, wanted):
    now = contents("models")
    assert earlier in (now, contents("models/output.run1")), "the earlier run was damaged"
    listed = [
        name for name in now if name.endswith((".json", ".safetensors")) and "stats" not in name
    ]
    opened = {name: checkpoint.load(f"models/{name}") for name in listed}
    is_new_run = not now.items() <= earlier.items()
    epochs = sorted(name.removesuffix(".json") for name in listed if name[7].isdigit())
    if is_new_run and epochs:
        losses = stats_of(f"models/{epochs[-1]}")["val_loss"]
        best = opened[f"output_{losses.index(min(losses))}.json"]
        assert opened["output_best.json"].notes["updates"] >= best.notes["updates"]

    assert finish(start(["train", "--resume"] if is_new_run else train)) == 0
    final = contents("models")
    assert final.keys() == wanted.keys()
    assert all(final[name] == wanted[name] for name in final if name.endswith((".0", "stats.json")))
    assert not list(Path("models").glob(".*.partial"))


def reset():
    for folder in ("models", "struck"):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree("earlier", "models")


def crash_runs(mode, count):
    Path("input.txt").write_text(prose())
    train = TRAIN + (LARGER if mode == "random" else [])
    # This process loads the kernels, on one thread: a pool of threads would not survive a fork.
    assert rnnlm(["preprocess", "--input", "input.txt"]) == 0
    once = (
        "--threads",
        "1",
        "--num-epochs",
        "1",
        "--seed",
        "2",
        "--checkpoint-name",
        "earlier/output",
    )
    assert rnnlm([*TRAIN, *once]) == 0
    earlier = contents("earlier")
    for _ in range(2):
        reset()
        began = time.monotonic()
        assert finish(start(train)) == 0
    duration, wanted = time.monotonic() - began, contents("models")

    crashes, moments = 0, random.Random(0)
    while crashes < count:
        reset()
        if mode == "random":
            process = start(train)
            time.sleep(moments.uniform(0, duration))
            os.kill(process, signal.SIGKILL)
            if finish(process) == 0:
                continue
        else:
            status = finish(start(train, lambda point=crashes: sabotage(point, mode)))
            if not Path("struck").exists():
                break
            assert status in ([-signal.SIGKILL] if mode == "kill" else [0, 1]), Path(
                "log"
            ).read_text()[-2000:]
        check_and_resume(train, earlier, wanted)
        crashes += 1
    return crashes


if __name__ == "__main__":
    out, err = os.dup(1), os.dup(2)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        silence()
        try:
            survived = crash_runs(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 10_000)
        finally:
            os.dup2(out, 1)
            os.dup2(err, 2)
    print(f"{survived} crashes survived")
