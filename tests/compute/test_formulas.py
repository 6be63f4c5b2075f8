"""Our arithmetic against torch's and transformers' own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.activations import ACT2CLS, ACT2FN

from ffn_inspect.compute.probing.identify import identify
from ffn_inspect.forms import LEARNED_ACTIVATIONS, Form, activation_named
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS, hidden, learned_activation, relative_error, split_fused

X = torch.linspace(-60, 60, 4001, dtype=torch.float64)
SCALES = torch.tensor([0.1, 1, 3, 10, 40])[:, None]
GATE, UP = torch.randn(2, 5, 400, generator=torch.Generator().manual_seed(0)) * SCALES


@pytest.mark.parametrize("spelling", sorted(ACT2CLS))
def test_each_activation_of_transformers(spelling):
    name, theirs = activation_named(spelling), ACT2FN[spelling].double()
    ours = learned_activation(name, theirs.state_dict()) if name in LEARNED_ACTIVATIONS else FIXED_ACTIVATIONS[name]
    torch.testing.assert_close(ours(X), theirs(X), rtol=1e-7, atol=1e-7)


def test_glu_is_torchs():
    both = torch.cat([UP, GATE], dim=-1)
    torch.testing.assert_close(hidden(Form(True, "sigmoid"), *split_fused(both, "up_first")), torch.nn.GLU()(both))


@pytest.mark.parametrize("dim", [0, 1, -1, -2])
def test_interleaved_gates_are_the_even_ones(dim):
    both = torch.arange(24).reshape(4, 6)
    gate, up = split_fused(both, "interleaved", dim)
    assert torch.equal(gate.movedim(dim, 0), both.movedim(dim, 0)[::2])
    assert torch.equal(up.movedim(dim, 0), both.movedim(dim, 0)[1::2])


@pytest.mark.parametrize("expected", [torch.zeros(3), torch.tensor([1, torch.nan, 1])])
def test_zero_and_non_finite_outputs_agree_with_nothing(expected):
    assert relative_error(expected, expected) == float("inf")


def identified(h):
    def distance(form):
        return sum(relative_error(hidden(form, g, u), row) for g, u, row in zip(GATE, UP, h, strict=True))

    fit = identify(distance, gated=True, tolerance=2e-6)
    return fit and fit.form


@pytest.mark.parametrize("spelling", ["gelu", "gelu_new", "quick_gelu", "swish", "relu2"])
def test_identifying_an_activation(spelling):
    assert identified(ACT2FN[spelling](GATE) * UP) == Form(True, activation_named(spelling))


@settings(max_examples=5)
@given(st.integers(2, 22).map(lambda halves: halves / 2), st.booleans())
def test_identifying_a_clamp_that_nobody_published(limit, before):
    silu = torch.nn.functional.silu
    gate = silu(GATE.clamp(max=limit)) if before else silu(GATE).clamp(max=limit)
    assert identified(gate * UP.clamp(-limit, limit)) == Form(True, "silu", limit, "before" if before else "after")


def test_identifying_other_caps():
    h = 6 * torch.tanh(GATE / 6) * GATE.sigmoid() * 30 * torch.tanh(UP / 30)
    assert identified(h) == Form(True, "situ", beta=6.0, linear_beta=30.0)


def test_a_stranger_is_not_identified():
    assert identified(GATE.sin() * UP) is None
