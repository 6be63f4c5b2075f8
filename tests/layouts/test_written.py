"""What real quantizers wrote, against what their own libraries compute."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from ffn_inspect import check_model, count_params
from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.errors import InspectError
from ffn_inspect.layouts.values import dequantized, effective, effective_bias
from fixtures.written import UNREAD, Written, names

READ = [name for name in names() if name not in UNREAD]
DENSE = [name for name in READ if "moe" not in name and "gpt_oss" not in name]


def by_name(written):
    checkpoint = open_checkpoint(written.folder)
    return checkpoint, {weight.name: weight for weight in checkpoint.weights}


def first_ffn(written, x):
    checkpoint, weights = by_name(written)
    path = next(name for name in weights if ".0.mlp." in name).partition(".mlp.")[0]

    def linear(name, x):
        raw = checkpoint.read_weight(weights[f"{path}.mlp.{name}.weight"])
        bias = weights.get(f"{path}.mlp.{name}.bias")
        bias = effective_bias(raw, dequantized(checkpoint.read_weight(bias))) if bias else 0
        return torch.from_numpy(x.numpy() @ effective(raw).T + bias)

    if checkpoint.config["model_type"] == "gpt2":
        return linear("c_proj", functional.gelu(linear("c_fc", x), approximate="tanh"))
    if checkpoint.config["model_type"] == "gpt_neox":
        return linear("dense_4h_to_h", functional.gelu(linear("dense_h_to_4h", x)))
    return linear("down_proj", functional.silu(linear("gate_proj", x)) * linear("up_proj", x))


@pytest.mark.parametrize("name", DENSE)
def test_the_first_ffn_computes_what_the_writer_does(name):
    expected = Written(name).expected()
    found = first_ffn(Written(name), torch.from_numpy(expected["input"])).numpy()
    # Some libraries round their weights to 16 bits. Quantization itself costs ten times as much and more.
    assert np.linalg.norm(found - expected["output"]) < 0.006 * np.linalg.norm(expected["output"])


@pytest.mark.parametrize("name", READ)
def test_nothing_is_in_doubt_and_no_tensor_counts_twice(name):
    checkpoint = open_checkpoint(Written(name).folder)
    assert not (checkpoint.quantization and checkpoint.quantization.unexplained)
    assert [weight.name for weight in checkpoint.weights if weight.fault or weight.unexplained] == []
    owned = [stored.name for weight in checkpoint.weights for stored in (weight.values, *weight.companions)]
    assert sorted(owned) == sorted(stored.name for stored in checkpoint.stored)


@pytest.mark.parametrize("name", READ)
def test_the_parameters_are_those_of_the_source(name):
    assert count_params(Written(name).folder).total == count_params(Written(name).source.folder).total


@pytest.mark.parametrize("name", names())
def test_check_finds_no_error(name):
    assert [finding for finding in check_model(Written(name).folder).findings if finding.severity == "error"] == []


@pytest.mark.parametrize("name", [*DENSE, *UNREAD])
def test_the_weights_of_the_layers_have_the_names_of_the_source(name):
    found, source = (by_name(written)[1] for written in (Written(name), Written(name).source))
    assert {name for name in found if ".mlp." in name and not name.endswith(".bias")} == {
        name for name in source if ".mlp." in name and not name.endswith(".bias")
    }


@pytest.mark.parametrize(("name", "packing"), UNREAD.items())
def test_other_packings_are_refused_by_name(name, packing):
    checkpoint, weights = by_name(Written(name))
    down = next(
        weight for name, weight in weights.items() if ".0.mlp." in name and "down_proj" in name and weight.layout
    )
    assert (down.layout, down.packing) == ("unknown", packing)
    with pytest.raises(InspectError) as refusal:
        effective(checkpoint.read_weight(down))
    assert packing in refusal.value.message
