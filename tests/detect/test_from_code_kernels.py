"""Activations that are a repository's own kernels. Each is held against the same function in torch."""

import pytest
import torch

from ffn_inspect import inspect_model
from fixtures.own_source import FUSED, THREE, TWO, build, recomputed, source, write

TRITON = "import triton\nimport triton.language as tl\n"
FLAT = f"""{TRITON}
@triton.jit
def kernel(first, second, result, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(first + at, mask=at < count).to(tl.float32)
    u = tl.load(second + at, mask=at < count)
    tl.store(result + at, g * tl.sigmoid(g) * u, mask=at < count)

def f(g, u):
    h = torch.empty_like(g)
    kernel[(triton.cdiv(g.numel(), 64),)](g, u, h, g.numel(), BLOCK=64)
    return h
"""
BY_ROWS = f"""{TRITON}
@triton.autotune([triton.Config(dict(BLOCK=64))], key=["width"])
@triton.jit
def kernel(both, result, stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    both += row * stride
    g = tl.load(both + GATE, mask=columns < width)
    u = tl.load(both + UP, mask=columns < width)
    tl.store(result + row * width + columns, tl.maximum(g, 0.0) * u, mask=columns < width)

def f(y):
    y = y.view(-1, y.shape[-1])
    h = torch.empty(y.shape[0], 24)
    kernel[(y.shape[0],)](y, h, y.stride(0), 24)
    return h
"""
IN_PLACE = f"""{TRITON}
@triton.jit
def kernel(values, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(values + at, mask=at < count)
    tl.store(values + at, tl.where(x > 0, x, 0.0), mask=at < count)

def f(y):
    kernel[(1,)](y, y.numel(), BLOCK=1024)
    return y
"""
JITERATOR = 'f = torch.cuda.jiterator._create_jit_fn("template <typename T> T f(T x, T y) {{ {} }}")'
OF_TWO, OF_ONE = "return self.b(f(self.c(x), self.a(x)))", "return self.b(f(self.a(x)))"


def by_rows(gate, up):
    return BY_ROWS.replace("GATE", gate).replace("UP", up)


# The modules, the forward, the kernel, and what it computes.
FOLLOWED = {
    "flat": (THREE, OF_TWO, FLAT, "f = lambda g, u: F.silu(g) * u"),
    "in place": (TWO, OF_ONE, IN_PLACE, "f = F.relu"),
    "halves": (FUSED, OF_ONE, by_rows("width + columns", "columns"), "f = lambda y: y[:, 24:].relu() * y[:, :24]"),
    "pairs": (FUSED, OF_ONE, by_rows("2 * columns", "2 * columns + 1"), "f = lambda y: y[:, ::2].relu() * y[:, 1::2]"),
    "jiterator": (
        THREE,
        OF_TWO,
        JITERATOR.format("return float(y) * float(x) / (1.0f + ::exp(-float(y)));"),
        "f = lambda x, y: F.silu(y) * x",
    ),
    "jiterator with erf": (
        THREE,
        OF_TWO,
        JITERATOR.format("return 0.5f * x * (1 + std::erf(x * 0.70710678f)) * y;"),
        "f = lambda x, y: F.gelu(x) * y",
    ),
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_an_elementwise_kernel_is_followed(tmp_path, case):
    init, forward, kernel, in_torch = FOLLOWED[case]
    model, x = build(tmp_path, source(init, forward, in_torch)), 3 * torch.randn(5, 8)
    write(tmp_path, source(init, forward, kernel))
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert ffn.basis == ("code" if "jiterator" in case else "inferred")
    torch.testing.assert_close(recomputed(ffn, model, x), model.layers[0].mlp(x))


NOT_FOLLOWED = {
    "a sum over lanes": FLAT.replace("* u,", "* u / tl.sum(u),"),
    "a load that a value masks": FLAT.replace("second + at, mask=at < count", "second + at, g > 0, 0.0"),
    "a store that a value masks": FLAT.replace("* u, mask=at < count", "* u, mask=(at < count) & (g > 0)"),
    "a shifted channel": FLAT.replace("second + at", "second + at + 1"),
    "reversed channels": FLAT.replace("second + at", "second + count - at"),
    "a step that is not described": FLAT.replace("tl.sigmoid(g)", "tl.sin(g)"),
    "a factor by position": FLAT.replace("* u,", "* u * at,"),
    "a huge address": FLAT.replace("    u =", "    at += 3\n" + "    at = at * at\n" * 60 + "    u ="),
    "an endless loop": FLAT.replace("    u =", "    while True:\n        g = g + 0\n    u ="),
    "in place, over lanes": FLAT.replace("* u,", "* u / tl.sum(u),")
    .replace("torch.empty_like(g)", "g")
    .replace("return h", "return F.relu(g) * u"),
    "division of integers": JITERATOR.format("return x * y / (2 / 2 + ::exp(-x));"),
    "two statements": JITERATOR.format("x = x * x; return x * y;"),
    "Python in C++": JITERATOR.format("return exit(x) * y;"),
}


@pytest.mark.parametrize("case", NOT_FOLLOWED)
def test_any_other_kernel_leaves_the_form_unknown(tmp_path, monkeypatch, case):
    monkeypatch.setattr("ffn_inspect.detect.from_code.interpreter.machine.MOST_STEPS", 50_000)
    build(tmp_path, source(THREE, OF_TWO))
    write(tmp_path, source(THREE, OF_TWO, NOT_FOLLOWED[case]))
    assert [ffn.form.is_known for ffn in inspect_model(tmp_path).layer_ffns] == [False] * 3
