"""The GPU kernels without a GPU: run by Triton's interpreter, and compiled for two GPUs."""

import re

import pytest
import torch

from rnnlm.gpu import plan, source
from rnnlm.nn import gpu
from tests.parity import assert_near, everything, pair
from tests.support import CELLS, stats_of

triton = pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _fresh_kernels():
    """Triton decides between compiling and interpreting when a kernel is defined."""
    source.kernel_of.cache_clear()
    yield
    source.kernel_of.cache_clear()


def triton_pair(kind, *sizes):
    tuned, plain = pair(kind, *sizes)
    tuned.backend = "triton"
    return tuned, plain


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize(
    ("steps", "rows", "width", "hidden", "zoneout", "widest_loop"),
    [(1, 1, 1, 1, 0, 128), (3, 17, 5, 19, 0.3, 128), (3, 2, 7, 35, 0.3, 0), (1, 1, 3, 2, 0, 0)],
)
def test_parity_in_the_interpreter(
    monkeypatch, kind, steps, rows, width, hidden, zoneout, widest_loop
):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(plan, "WIDEST_LOOP", widest_loop)
    tuned, plain = triton_pair(kind, width, hidden, zoneout, zoneout)
    assert_near(everything(tuned, steps, rows), everything(plain, steps, rows), 2e-5)
    assert source.kernel_of.cache_info().currsize


@pytest.mark.parametrize("kind", CELLS)
def test_rounded_products_in_the_interpreter(monkeypatch, kind):
    """In float16, since the interpreter's bfloat16 product is wrong. The code is the same."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(plan, "ROUNDED", torch.float16)
    tuned, plain = triton_pair(kind, 6, 9)
    rounded, exact = everything(tuned, 3, 2, bf16=True), everything(plain, 3, 2)
    assert_near(rounded, exact, 0.005)
    assert (rounded[0] - exact[0]).abs().max() > 1e-5


def test_training_follows_the_cpu_kernels(prepared, monkeypatch):
    flags = "--max-batches", 2, "--seq-length", 3, "--max-batches-val", 1, "--zoneout", 0.2
    prepared.train(*flags, "--checkpoint-name", "cpu")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    prepared.train(*flags, "--backend", "triton")
    assert source.kernel_of.cache_info().currsize
    for key, values in stats_of("cpu_0").items():
        assert stats_of()[key] == pytest.approx(values, abs=1e-4)


class Recorder:
    """Stands in for a kernel, and notes how it is launched."""

    def __init__(self, kernel, launches):
        self._kernel, self._launches = kernel, launches

    def __getitem__(self, grid):
        return lambda *values, num_warps: self._launches.setdefault(
            self._kernel, (values, num_warps)
        )


def compiled_kernels(monkeypatch, kind, width, bf16, architecture):
    launches, real = {}, source.kernel_of
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "supports", lambda weight: True)
        patch.setattr(source, "kernel_of", lambda *key: Recorder(real(*key), launches))
        everything(triton_pair(kind, width, width)[0], 2, 16, bf16)
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    types = {torch.float32: "*fp32", torch.bfloat16: "*bf16"}
    for kernel, (values, warps) in launches.items():
        signature = {
            name: types[value.dtype] if torch.is_tensor(value) else "i32"
            for name, value in zip(kernel.arg_names, values, strict=True)
        }
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(4, len(values))}
        program = triton.compiler.ASTSource(kernel, signature, attrs=aligned)
        yield triton.compile(program, target, {"num_warps": warps})


@pytest.mark.parametrize(
    ("kind", "width", "bf16", "architecture"),
    [
        ("GRIDGRU", 128, True, 90), ("GRU", 256, False, 80), ("LSTM", 128, False, 80),
        ("LSTM", 512, True, 90), ("RNN", 64, False, 90), ("RNN", 144, True, 80),
    ],
)  # fmt: skip
def test_kernels_compile_to_tensor_cores_and_fit(monkeypatch, kind, width, bf16, architecture):
    kernels = list(compiled_kernels(monkeypatch, kind, width, bf16, architecture))
    # The least shared memory that any card of these generations gives a block.
    assert max(kernel.metadata.shared for kernel in kernels) <= 99 * 1024
    wanted = rf"mma\S*\.{'bf16' if bf16 else 'tf32'}"
    assert sum(bool(re.search(wanted, kernel.asm["ptx"])) for kernel in kernels) >= 2
