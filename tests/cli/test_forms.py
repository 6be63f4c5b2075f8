import pytest
import torch
from torch.nn import functional

from ffn_inspect.forms import TITLES


def test_every_form_is_listed_within_80_columns(cli):
    code, out, _ = cli("forms", "--hidden", 4096, "--multiple-of", 256)
    assert code == 0
    assert all(f"  {name} " in out for name in TITLES if name != "unknown")
    assert "11008" in out
    assert max(map(len, out.splitlines())) <= 80


def test_json_has_matrices_and_widths(cli):
    forms = {row["form"]: row for row in cli("forms", "--json", "--hidden", 4096).json["forms"]}
    assert (forms["plain"]["matrices"], forms["plain"]["intermediate_size"]) == (2, 16384)
    assert (forms["swiglu"]["matrices"], forms["swiglu"]["intermediate_size"]) == (3, 10923)
    assert sorted(forms["geglu"]["activations"]) == ["gelu", "gelu_tanh", "quick_gelu"]


@pytest.mark.parametrize(("form", "gate"), [("geglu", functional.gelu), ("swiglu", functional.silu)])
def test_a_gate_range_begins_at_the_minimum(cli, form, gate):
    listed = next(row for row in cli("forms", "--json").json["forms"] if row["form"] == form)
    assert listed["gate_range"].startswith(f"−{-gate(torch.linspace(-5, 5, 1001)).min():.2f} ")


@pytest.mark.parametrize("options", [("--hidden", 0), ("--hidden", "9" * 400), ("--multiple-of", 256)])
def test_bad_sizes_are_refused(cli, options):
    code, out, _ = cli("forms", *options)
    assert (code, out) == (2, "")
