"""Every tuned path equals the reference."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from llvmlite import binding as llvm

from rnnlm.checkpoint import Layer
from rnnlm.kernels import buffers, output
from rnnlm.kernels.plan import Plan
from rnnlm.nn import cpu
from rnnlm.nn.model import LanguageModel
from tests.parity import assert_near, everything, pair
from tests.support import CELLS, ROOT, python


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("bf16", [False, True])
@given(
    steps=st.integers(1, 7), rows=st.integers(1, 40), width=st.integers(1, 90),
    hidden=st.integers(1, 90), zoneout=st.sampled_from([0, 0.3]), training=st.booleans(),
    threads=st.sampled_from([1, 2, 3]),
)  # fmt: skip
@example(steps=1, rows=1, width=1, hidden=1, zoneout=0, training=True, threads=2)
@example(steps=3, rows=1, width=257, hidden=301, zoneout=0.3, training=True, threads=2)
@example(steps=2, rows=250, width=130, hidden=33, zoneout=0.3, training=True, threads=2)
@example(steps=4, rows=130, width=64, hidden=128, zoneout=0, training=True, threads=16)
@example(steps=150, rows=2, width=17, hidden=16, zoneout=0, training=True, threads=2)
@example(steps=45, rows=40, width=20, hidden=70, zoneout=0.3, training=True, threads=2)
@example(steps=300, rows=3, width=9, hidden=140, zoneout=0, training=True, threads=2)
def test_parity(kind, bf16, steps, rows, width, hidden, zoneout, training, threads):
    torch.set_num_threads(threads)
    tuned, plain = (layer.train(training) for layer in pair(kind, width, hidden, zoneout, zoneout))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "has_bf16", lambda: True)  # emulated where the CPU lacks it
        actual = everything(tuned, steps, rows, bf16)
    assert_near(actual, everything(plain, steps, rows), 0.04 if bf16 else 2e-5)


@pytest.mark.parametrize("kind", CELLS)
def test_reference_under_autocast_is_near_but_not_float32(kind):
    plain = pair(kind, 9, 14)[1]
    rounded, exact = everything(plain, 5, 3, bf16=True), everything(plain, 5, 3)
    assert_near(rounded, exact, 0.04)
    assert not torch.equal(rounded[0], exact[0])


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1, 1), (7, 301, 67), (401, 130, 500)])
def test_products_match_numpy(bf16, rows, depth, columns):
    random = np.random.default_rng(0)
    left, weight, right = (
        random.standard_normal(shape, np.float32)
        for shape in ((1, rows, depth), (depth, columns), (1, rows, columns))
    )
    plan = Plan(1, rows, threads=2, bf16=bf16)
    out, back = plan.sequence(columns), plan.sequence(depth)
    d_weight, sums = plan.zeros(depth, columns), plan.zeros(columns)
    plan.product(out, left, weight)
    plan.product(back, right, weight.T)
    plan.weight_gradient(d_weight, left, right, sums)
    plan.run()
    a, w, b = (
        torch.tensor(array).to(torch.bfloat16 if bf16 else torch.float32).double().numpy()
        for array in (left[0], weight, right[0])
    )
    for ours, wanted in (
        (out[0], a @ w),
        (back[0], b @ w.T),
        (d_weight, a.T @ b),
        (sums, b.sum(0)),
    ):
        np.testing.assert_allclose(ours, wanted, atol=2e-4)


@pytest.mark.parametrize("kind", CELLS)
def test_results_do_not_depend_on_threads_or_other_rows(kind):
    layer, results = pair(kind, 70, 150, 0.2)[0], []
    for threads in (1, 2, 16):
        torch.set_num_threads(threads)
        results.append(everything(layer, 6, 37))
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)
    x = torch.randn(6, 37, 70)
    assert torch.equal(layer.eval()(x)[0][:, 20:21], layer(x[:, 20:21])[0])


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize(("size", "rows"), [(11, 20), (11, 1), (700, 5)])
def test_whole_model_parity(kind, size, rows, monkeypatch):
    """With a small vocabulary the first layer works from a table; a large one goes in blocks."""
    monkeypatch.setattr(output, "MAX_LOGITS", 16_000)
    monkeypatch.setattr("rnnlm.nn.model.MAX_LOGITS", 16_000)
    first = Layer(kind, 13, 21, 0.2)
    width = first.output_dim
    second = Layer(kind, width, 21)
    layers = [
        Layer("Embedding", size, 13), first, Layer("Dropout", width, width, 0.3), second,
        Layer("Linear", width, size),
    ]  # fmt: skip
    results = []
    for backend in ("auto", "reference"):
        torch.manual_seed(0)
        model = LanguageModel(layers, backend)
        before, inputs, targets = torch.randint(size, (3, 25, rows))
        state = model.advance(before)
        loss, accuracy, final = model.loss(inputs, targets, torch.rand(25, rows) / rows, state)
        gradients = torch.autograd.grad(3 * loss, list(model.parameters()))
        results.append([loss, accuracy, *gradients, *state[1], *final[0]])
    assert_near(*results, 1e-5)


def test_backward_can_run_twice_and_notices_a_changed_output():
    layer, x = pair("GRU", 4, 5)[0], torch.randn(3, 2, 4)
    y = layer(x)[0]
    first, second = (torch.autograd.grad(y.sum(), layer.weight, retain_graph=True) for _ in "ab")
    assert torch.equal(first[0], second[0])
    y.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("kind", CELLS)
def test_extremes_saturate_and_nan_survives(kind):
    tuned, plain = pair(kind, 6, 9)
    x = torch.randn(2, 3, 6) * 1e4
    torch.testing.assert_close(tuned(x)[1], plain(x)[1], atol=1e-5, rtol=0)
    x[0, 1, 0] = torch.nan
    assert tuned(x)[0][-1].isnan().all(-1).tolist() == [False, True, False]


def test_buffers_are_reused_only_when_no_view_is_left():
    array = buffers.empty(1237, 3)
    address, view = array.ctypes.data, torch.from_numpy(array[5:])
    del array
    other = buffers.empty(1237, 3)
    assert other.ctypes.data != address
    del view
    assert buffers.empty(1237, 3).ctypes.data == address


@pytest.mark.parametrize("lanes", [4, 16])
def test_tiles_of_other_processors(lanes, tmp_path):
    """Arm's and AVX-512's vector shapes, which LLVM maps onto whatever this CPU has."""
    script = (
        "import sys, pytest; from rnnlm.kernels import target as t;"
        f"t.LANES, t.TILE_VECTORS, t.PANEL, t.HAS_BF16 = {lanes}, 4, {4 * lanes}, False;"
        f"sys.exit(pytest.main([{__file__!r}, '-q', '-p', 'no:cacheprovider', '-k',"
        "'(whole_model and GRIDGRU) or (products_match and False)']))"
    )
    done = python("-c", script, env={"NUMBA_CACHE_DIR": str(tmp_path)}, cwd=ROOT)
    assert b"6 passed" in done.stdout


def test_bf16_tiles_compile_to_the_instruction():
    if not cpu.target.IS_X86:
        pytest.skip("needs LLVM for x86")
    script = (
        "import numba; from rnnlm.kernels import tiles;"
        "f = numba.njit(numba.void(*[numba.int64] * 12))(tiles.multiplier(True));"
        "print(f.inspect_asm(f.signatures[0]))"
    )
    env = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": "+avx,+avx512f,+avx512bf16"}
    assembly = python("-c", script, env=env).stdout.decode()
    assert any("vdpbf16ps" in line and "zmm" in line for line in assembly.splitlines())


def test_more_threads_than_cores_give_the_same_bits():
    """With real threads that are often late, so that their parts are taken by others."""
    script = """
import torch
from tests.parity import everything, pair
layer, results = pair("GRIDGRU", 200, 300, 0.2)[0], []
for threads in (1, 16):
    torch.set_num_threads(threads)
    results.append(everything(layer, 30, 2) + everything(layer, 7, 150))
assert all(map(torch.equal, *results))
"""
    for layer in ("default", "workqueue"):
        python("-c", script, env={"NUMBA_NUM_THREADS": "16", "NUMBA_THREADING_LAYER": layer})


def test_the_kernels_compile_for_arm():
    """Their LLVM code, with Arm's vector shapes, goes through the AArch64 back end."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    script = """
import numba
from rnnlm.kernels import target as t
t.LANES, t.TILE_VECTORS, t.PANEL, t.HAS_BF16, t.IS_X86 = 4, 4, 16, False, False
from rnnlm.kernels import choice, driver, pointwise, products, tiles, tokens
from rnnlm.kernels.cells import lstm
for f in (
    driver._work, tiles.multiplier(False), products.weight_gradient, tokens.score, choice._choose,
    pointwise.kernel_of(lstm._update),
):
    types = numba.void(*[numba.int64] * f.__code__.co_argcount)
    print(numba.cfunc(types, _nrt=False, error_model="numpy")(f).inspect_llvm(), end="\\0")
"""
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    assembly = ""
    for code in python("-c", script, env={"NUMBA_OPT": "0"}).stdout.decode().split("\0")[:-1]:
        module = llvm.parse_assembly(code)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        assembly += machine.emit_assembly(module)
    assert "fmla\tv" in assembly


def test_a_forward_pass_alone_leaks_nothing():
    y = pair("GRU", 4, 5)[0](torch.randn(3, 2, 4))[0]
    alive = weakref.ref(y)
    del y
    assert alive() is None


def test_a_gradient_of_zeros_with_no_memory():
    layer = pair("GRU", 4, 5)[0]
    layer(torch.randn(3, 2, 4))[0].sgn().sum().backward()
    assert not layer.weight.grad.any()
