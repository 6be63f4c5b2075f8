"""An adapter's values are those that peft's own merge gives."""

from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("peft")

import fixtures.adapters
from ffn_inspect import diff_models, inspect_model, verify_model
from ffn_inspect.checkpoint.matrices import open_weight
from fixtures.adapters import load, write_adapter, write_merged

MLP = ["gate_proj", "up_proj", "down_proj"]
WRITTEN = Path(fixtures.adapters.__file__).parent / "written"
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
SQUARE = {"hidden_size": 32, "moe_intermediate_size": 16}
CASES = {
    "lora": ("llama", {}, {"target_modules": "all-linear"}),
    "rslora": ("llama", {}, {"target_modules": MLP, "use_rslora": True}),
    "dora": ("llama", {}, {"target_modules": [*MLP, "q_proj", "embed_tokens"], "use_dora": True}),
    "patterns": (
        "llama",
        {},
        {
            "target_modules": r".*mlp\.\w+_proj",
            "rank_pattern": {r"layers\.1\..*down_proj": 2, "up_proj": 7},
            "alpha_pattern": {"layers.0.mlp.gate_proj": 20, "gate_proj": 1},
        },
    ),
    "some layers": ("llama", {}, {"target_modules": MLP, "layers_to_transform": [1]}),
    "biases": ("llama", {"mlp_bias": True}, {"target_modules": MLP, "bias": "all"}),
    "lora_bias": ("llama", {"mlp_bias": True}, {"target_modules": MLP, "lora_bias": True}),
    "saved": ("llama", {}, {"target_modules": ["q_proj"], "modules_to_save": ["mlp", "post_attention_layernorm"]}),
    "saved, with all biases": (
        "gpt2",
        {},
        {"target_modules": ["c_fc"], "modules_to_save": ["ln_2"], "bias": "all"},
    ),
    "pickled": ("llama", {}, {"target_modules": MLP, "safe_serialization": False}),
    "conv1d": ("gpt2", {}, {"target_modules": "all-linear"}),
    "conv1d dora": ("gpt2", {}, {"target_modules": "all-linear", "use_dora": True}),
    "fused": ("phi3", {}, {"target_modules": "all-linear", "use_dora": True}),
    "stacked on loading": ("qwen3_moe", {}, STACKS),
    "square stack": ("qwen3_moe", SQUARE, {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
    "saved experts": ("qwen3_moe", {}, {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
    "renamed, with router": ("mixtral", {}, {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "renamed stacks": (
        "granitemoe",
        {},
        STACKS | {"target_parameters": [*STACKS["target_parameters"], "router.weight"]},
    ),
    "interleaved in the files": ("inkling2_text", {}, STACKS),
    "transposed stacks": ("gpt_oss", {}, STACKS),
    "square transposed stack": (
        "gpt_oss",
        {"hidden_size": 32, "intermediate_size": 32},
        {"target_modules": [], "target_parameters": ["experts.down_proj"]},
    ),
    "undeclared transposed stacks": ("llama4_text", {}, STACKS),
    "shared experts": ("deepseek_v3", {}, {"target_modules": MLP}),
    "towers": ("llava", {}, {"target_modules": [*MLP, "fc1", "fc2"]}),
    "renamed projections": ("vit", {}, {"target_modules": ["fc1", "fc2"]}),
}


def assert_same_values(adapter, merged):
    """Every weight, whole; and the FFNs' matrices by rows too."""
    ours, theirs = inspect_model(adapter), inspect_model(merged)
    assert ours.checkpoint.adapter.terms
    assert ours.checkpoint.adapter.left_out == {}
    weights = {weight.name: weight for weight in theirs.checkpoint.weights}
    for weight in ours.checkpoint.weights:
        for expert in ours.checkpoint.expert_ids(weight) or [None]:
            found = open_weight(ours.checkpoint, weight, expert=expert).stored.whole()
            expected = open_weight(theirs.checkpoint, weights[weight.name], expert=expert).stored.whole()
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=weight.name)
    for one, other in zip(ours.layer_ffns, theirs.layer_ffns, strict=True):
        for expert in range(one.experts) if one.role == "routed_experts" else [None]:
            expected = other.matrices(theirs.checkpoint, expert)
            for part, matrix in one.matrices(ours.checkpoint, expert).items():
                np.testing.assert_allclose(matrix.values(slice(3, 9)), expected[part].values()[3:9], 1e-5, 1e-6)


@pytest.mark.parametrize("case", CASES)
def test_the_values_are_those_of_pefts_merge(case, tiny, adapter_of, tmp_path):
    model_type, overrides, options = CASES[case]
    base = tiny(model_type, **overrides)
    adapter = adapter_of(base, **options)
    write_merged(base, adapter, tmp_path)
    assert_same_values(adapter, tmp_path)
    assert diff_models(adapter, tmp_path).status == "same"
    assert diff_models(adapter, base).status == "different"


@pytest.mark.parametrize("is_base_stacked", [False, True])
def test_an_adapter_with_a_module_for_each_expert(is_base_stacked, tiny, adapter_of, edited, tmp_path):
    """As peft wrote them under transformers 4. Today's peft converts them as it loads."""
    base = tiny("qwen3_moe")
    model = load(base)
    if is_base_stacked:
        model.save_pretrained(base := tmp_path / "stacked", save_original_format=False)
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, stack in model.named_parameters():
        if name.endswith("experts.down_proj"):
            experts, hidden, width = stack.shape
            for expert, role in np.ndindex(experts, 3):
                module = f"base_model.model.{name.removesuffix('.down_proj')}.{expert}.{MLP[role]}"
                outputs, inputs = (hidden, width) if role == 2 else (width, hidden)
                tensors[f"{module}.lora_A.weight"] = torch.randn(4, inputs, generator=generator) / 10
                tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, 4, generator=generator) / 10
    adapter = edited(
        adapter_of(tiny("llama"), target_modules=MLP),
        lambda _: tensors,
        base_model_name_or_path=str(base),
        auto_mapping=None,
    )
    merged = write_merged(base, adapter, tmp_path / "merged")
    merged.save_pretrained(tmp_path / "merged", save_original_format=not is_base_stacked)
    assert_same_values(adapter, tmp_path / "merged")


def test_magnitudes_under_the_name_that_they_have_in_memory(tiny, adapter_of, edited, tmp_path):
    def renamed(tensors):
        return {name.replace("_vector", "_vector.weight"): tensor for name, tensor in tensors.items()}

    adapter = edited(adapter_of(tiny("llama"), target_modules=MLP, use_dora=True), renamed)
    write_merged(tiny("llama"), adapter, tmp_path)
    assert_same_values(adapter, tmp_path)


@pytest.mark.parametrize("is_dora", [False, True])
def test_a_quantized_base_is_dequantized_and_then_updated(is_dora, adapter_of):
    """peft's layer on bitsandbytes' own is the reference."""
    pytest.importorskip("bitsandbytes")
    from peft import PeftModel

    adapter = adapter_of(WRITTEN / "source-llama", target_modules=MLP, use_dora=is_dora)
    base = WRITTEN / "bitsandbytes-nf4"
    layer = PeftModel.from_pretrained(load(base), adapter).base_model.model.model.layers[0].mlp.up_proj
    inspection = inspect_model(adapter, base=base)
    found = inspection.layer_ffns[0].matrices(inspection.checkpoint)["up"].values()
    layer.train()  # in evaluation, bitsandbytes repacks the weights for a CPU kernel of lower precision
    layer.base_layer.compute_dtype = torch.float32
    expected = layer(torch.eye(found.shape[1])).detach().T
    np.testing.assert_allclose(found, expected, rtol=0.01, atol=1e-4)


@pytest.mark.parametrize("case", ["dora", "conv1d", "renamed stacks"])
def test_the_loaded_model_computes_what_peft_does(case, tiny, tmp_path):
    from ffn_inspect.activations.loading import load_model
    from ffn_inspect.compute.model_code.classes import model_code
    from ffn_inspect.progress import no_progress

    model_type, overrides, options = CASES[case]
    tokens = torch.arange(12)[None]
    expected = write_adapter(tiny(model_type, **overrides), tmp_path, **options)(tokens).logits
    inspection = inspect_model(tmp_path)
    model = load_model(inspection, *model_code(inspection.checkpoint, False), torch.float32, False, no_progress)
    torch.testing.assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-4)
    verification = verify_model(tmp_path)
    assert verification.status == "verified"
    assert any("not the adapter's update" in note for note in verification.notes)
