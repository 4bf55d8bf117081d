"""Real `torchrun` jobs, over gloo on the loopback address."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support import ROOT, TINY, prose, stats_of, weights_of


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def torchrun(ranks, *flags, port=None, node=0, nodes=1, folder="."):
    command = [
        sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, "--nnodes", nodes,
        "--node-rank", node, "--master-addr", "127.0.0.1", "--master-port", port or free_port(),
        ROOT / "train.py", *flags,
    ]  # fmt: skip
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(map(str, command), env=environment, cwd=folder, **pipes) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                for process in [*psutil.Process(job.pid).children(), job]:
                    process.kill()


def finish(job):
    log = job.communicate(timeout=120)[0]
    assert job.returncode == 0, log
    return log


def wait_for(job, text):
    assert any(text in line for line in job.stdout)


def assert_follows(stem, other):
    for key, values in stats_of(other).items():
        np.testing.assert_allclose(stats_of(stem)[key], values, atol=1e-3, err_msg=key)
    np.testing.assert_allclose(weights_of(stem), weights_of(other), atol=1e-3)


def test_three_ranks_follow_one_process_with_masks_and_uneven_shares(cli):
    """The batch halves from 5 rows to 2 and 1, so that ranks are left with none."""
    cli.preprocess(prose(9000), "--mask-regex", "(?:the|cat|sat|on) ", "--val-frac", 0.5)
    flags = "--batch-size", 5, "--use-masks", "--max-batches", 6, "--double-seq-on", "1,2"
    flags += "--num-epochs", 3, "--clip-norm", 0.3, "--seq-length", 2, "--learning-rate", 0.01
    cli.train(*flags, "--checkpoint-name", "alone")
    with torchrun(3, *TINY, *flags) as job:
        log = finish(job)
    assert (log.count("epoch 2: val loss"), log.count("epoch 1, step 6/6")) == (1, 1)
    assert_follows("models/output_2", "alone_2")


def test_two_machines_lose_a_rank_and_another_number_resumes(prepared):
    flags = "--carry-state", "--accumulate", 2, "--batch-size", 3, "--seq-length", 4
    flags += "--num-epochs", 2, "--checkpoint-every", 7, "--optimizer", "muon", "--muon-rate", 1e-3
    prepared.train(*flags, "--checkpoint-name", "alone")
    shutil.copytree("data", "far/data")

    def two_machines(*more):
        stack, settings = contextlib.ExitStack(), {"port": free_port(), "nodes": 2}
        near = stack.enter_context(torchrun(1, *more, **settings))
        far = stack.enter_context(torchrun(1, *more, node=1, folder="far", **settings))
        return stack, near, far

    stack, near, far = two_machines(*TINY, *flags)
    with stack:
        wait_for(near, "step 20/")
        psutil.Process(far.pid).children()[0].kill()
        assert "error: another rank has stopped" in near.communicate(timeout=60)[0]
        assert near.returncode and far.wait(60)  # noqa: PT018
    stack, near, far = two_machines("--resume")
    with stack:
        wait_for(near, "epoch 1, step 5/")
        psutil.Process(far.pid).children()[0].send_signal(signal.SIGTERM)
        log = near.communicate(timeout=60)[0]
        assert "Stopped and saved at epoch 1" in log
        assert re.search(r"exitcode *: 143", log)
    assert os.listdir("far") == ["data"]
    prepared("train", "--resume")
    assert_follows("models/output_1", "alone_1")


def test_ranks_agree_on_the_preset_and_the_budget(prepared):
    flags = "--preset", "tuned", "--time-budget", 12, "--num-epochs", 9999, "--device", "cpu"
    with torchrun(2, *flags) as job:
        log = finish(job)
    assert (log.count("The preset chose"), log.count("Finished")) == (1, 1)
    assert Path("models/output_best.0").exists()


def test_all_ranks_skip_a_step_that_is_bad_on_one(prepared):
    Path("sitecustomize.py").write_text("""
import atexit, itertools, os, pathlib
if os.environ.get("RANK") == "1":
    from rnnlm.nn.model import LanguageModel
    real, calls = LanguageModel.loss, itertools.count(1)
    def loss(*arguments):
        result = real(*arguments)
        return result._replace(nats=result.nats * (float("nan") if next(calls) == 3 else 1))
    LanguageModel.loss = loss
    tasks = lambda: pathlib.Path("/proc/self/task").glob("*/comm")
    atexit.register(lambda: print("gloo threads:", sum("gloo" in t.read_text() for t in tasks())))
""")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([os.getcwd(), str(ROOT)]))
        with torchrun(2, *TINY, "--max-batches", 5, "--dropout", 0.2) as job:
            log = finish(job)
    assert log.count("Skipped step 3") == 1
    assert "gloo threads: 0" in log  # one that is left can abort the exit
    assert len(stats_of()["train_loss"]) == 4
