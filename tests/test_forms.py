import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ffn_inspect.errors import InspectError
from ffn_inspect.forms import ACTIVATIONS, LEARNED_ACTIVATIONS, Form
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS, hidden
from ffn_inspect.forms.spec import parse_spec

SWIGLU, UNKNOWN = Form(True, "silu"), Form(None, None)
GPT_OSS = Form(True, "silu", 7.0, "before", alpha=1.702, up_offset=1.0)

activations = st.sampled_from(sorted(FIXED_ACTIVATIONS))
constants = st.integers(1, 50_000).map(lambda thousandths: thousandths / 1000)
clamps = st.sampled_from(["before", "after"])
forms = st.one_of(
    st.builds(Form, st.booleans(), activations),
    st.builds(Form, st.just(True), activations, constants, clamps),
    st.builds(Form, st.just(True), st.just("silu"), constants, clamps, alpha=constants, up_offset=constants),
    st.builds(Form, st.just(True), st.just("situ"), beta=constants, linear_beta=st.none() | constants),
)


@pytest.mark.parametrize(
    ("form", "name", "formula"),
    [
        (Form(False, "relu"), "plain", "h = relu(u)"),
        (Form(True, "sigmoid"), "glu", "h = sigmoid(g) · u"),
        (Form(True, "relu"), "reglu", "h = relu(g) · u"),
        (Form(True, "quick_gelu"), "geglu", "h = quick_gelu(g) · u"),
        (Form(True, "relu2"), "gated", "h = relu2(g) · u"),
        (Form(True, "silu", 10.0, "before"), "clamped_swiglu", "h = silu(min(g, 10)) · clip(u, −10, 10)"),
        (Form(True, "silu", 10.0, "after"), "clamped_swiglu", "h = min(silu(g), 10) · clip(u, −10, 10)"),
        (Form(True, "gelu", 3.0, "before"), "geglu", "h = gelu(min(g, 3)) · clip(u, −3, 3)"),
        (GPT_OSS, "clamped_swiglu", "h = g′·σ(1.702·g′) · (clip(u, −7, 7) + 1), g′ = min(g, 7)"),
        (Form(True, "situ", beta=4.0, linear_beta=25.0), "situ", "h = 4·tanh(g/4)·σ(g) · 25·tanh(u/25)"),
        (Form(True, None), "unknown", "h = ?(g) · u"),
        (Form(None, "silu"), "unknown", "h = ?"),
    ],
)
def test_names_and_formulas(form, name, formula):
    assert (form.name, form.formula) == (name, formula)


def test_every_named_activation_can_be_computed():
    assert set(ACTIVATIONS) == {*FIXED_ACTIVATIONS, *LEARNED_ACTIVATIONS, "situ"}


@given(forms, st.floats(-60, 60), st.floats(-60, 60))
def test_the_printed_formula_is_the_one_that_is_computed(form, g, u):
    def scalar(function):
        return lambda x: float(function(torch.tensor(x, dtype=torch.float64)))

    names = {name: scalar(function) for name, function in FIXED_ACTIVATIONS.items()}
    names |= {"g": g, "u": u, "σ": names["sigmoid"], "clip": lambda x, low, high: max(low, min(x, high))}
    python = form.formula.replace("·", "*").replace("−", "-").replace("′", "_")
    for statement in reversed(re.split(r", (?=g_ =)", python)):
        exec(statement, names)
    gate, up = torch.tensor([g, u], dtype=torch.float64)
    assert math.isclose(names["h"], hidden(form, gate if form.gated else None, up), rel_tol=1e-9, abs_tol=1e-12)


@given(forms)
def test_a_form_survives_its_spec(form):
    spec = parse_spec(form.spec)
    assert spec.resolve(UNKNOWN) == form
    assert spec.matches(form)


@given(st.text("swiglu_clampedt:,=10.-nf ", max_size=30) | st.text(max_size=10))
def test_any_text_is_a_spec_or_a_clear_error(text):
    try:
        assert parse_spec(text).name in text.lower().replace("-", "_")
    except InspectError as error:
        assert repr(text) in error.message


@pytest.mark.parametrize(
    ("text", "form", "matches"),
    [
        ("SwiGLU", SWIGLU, True),
        ("swiglu:swish", SWIGLU, True),
        ("geglu", Form(True, "gelu_tanh"), True),
        ("geglu:gelu_new", Form(True, "gelu_tanh"), True),
        ("geglu:gelu", Form(True, "gelu_tanh"), False),
        ("geglu", Form(True, "gelu", 10.0, "before"), False),
        ("swiglu", GPT_OSS, False),
        ("clamped_swiglu, limit=7", GPT_OSS, True),
        ("clamped_swiglu,limit=10", GPT_OSS, False),
        ("plain:silu", SWIGLU, False),
        ("swiglu", Form(None, "silu"), False),
    ],
)
def test_matching(text, form, matches):
    assert parse_spec(text).matches(form) is matches


def test_a_claim_borrows_only_what_it_cannot_do_without():
    assert parse_spec("clamped_swiglu").resolve(GPT_OSS) == Form(True, "silu", 7.0, "before")
    assert parse_spec("geglu").resolve(Form(True, "gelu_tanh")).activation == "gelu_tanh"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("swigloo", "no form 'swigloo'"),
        ("unknown", "no form"),
        ("plain:rely", "no activation 'rely'"),
        ("swiglu:gelu", "does not have the activation gelu"),
        ("swiglu,limit=10", "no constant 'limit'"),
        ("clamped_swiglu,limit=nan", "positive number"),
        ("clamped_swiglu,limit=1,limit=2", "twice"),
        ("clamped_swiglu,clamp=during", "before or after"),
        ("clamped_swiglu", "needs a limit"),
        ("geglu", "several activations"),
        ("situ", "needs its caps"),
    ],
)
def test_bad_claims_say_what_is_wrong(text, complaint):
    with pytest.raises(InspectError, match=complaint):
        parse_spec(text).resolve(SWIGLU)
