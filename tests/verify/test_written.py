"""Checkpoints that real quantizers wrote, against what their own libraries compute."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import gelu, linear

from ffn_inspect import verify_model
from fixtures.checkpoints import write_checkpoint
from fixtures.engine import Engine
from fixtures.written import UNREAD, Written, names

TRANSFORMED = ["autoawq-gpt_neox", "llmcompressor-spinquant-r4-w4a16", *names("*-quip-*")]
# These libraries round the dequantized weights to 16 bits.
ROUNDED = ["autoawq-gpt_neox", "bitsandbytes-gpt2-nf4", "bitsandbytes-nf4", "llmcompressor-nvfp4"]
MLP = "model.layers.0.mlp"
SKIPPED = "weights misread: run-time transforms are skipped"


def tensors_of(written):
    return {name: torch.from_numpy(values) for name, values in written.expected().items()}


@pytest.mark.parametrize("name", [name for name in names() if name not in UNREAD])
def test_it_verifies_and_the_tool_passes_as_an_engine(name, tmp_path):
    written, exported, answers = Written(name), tmp_path / "vectors.safetensors", tmp_path / "answers.safetensors"
    verification = verify_model(written.folder, layers=[0], export=exported)
    assert verification.status == "verified"
    assert any("run-time transforms" in note for note in verification.notes) == (name in TRANSFORMED)
    (path,), theirs = verification.exported, tensors_of(written)
    save_file({f"{path}.{field}": theirs[field] for field in ("input", "output")}, answers)
    precision = "float16" if name in ROUNDED else written.provenance["computed_in"]
    assert verify_model(written.folder, against=answers, precision=precision).status == "verified"


@pytest.mark.parametrize(("name", "packing"), UNREAD.items())
def test_a_refused_packing_is_named_and_not_exported(name, packing, cli, tmp_path):
    outcome = cli("verify", Written(name).folder, "--export", tmp_path / "vectors.safetensors", "--json")
    assert outcome.code == 2
    assert packing in outcome.json["blocks"][0]["reason"]
    assert not (tmp_path / "vectors.safetensors").exists()


@pytest.mark.parametrize("culprit", ["mystery", "shuffle_channels"])
def test_what_is_unexplained_is_named_and_not_exported(culprit, altered, tmp_path):
    folder = Written("llmcompressor-w4a16").folder
    if culprit == "mystery":
        folder = altered(folder, lambda tensors: tensors.update({f"{MLP}.mystery": torch.ones(3)}))
    else:
        scheme = verify_model(folder).inspection.checkpoint.config["quantization_config"]
        folder = altered(folder, quantization_config=scheme | {culprit: True})
    verification = verify_model(folder, layers=[0], export=tmp_path / "vectors.safetensors")
    assert (verification.status, verification.exported) == ("unconfirmed", ())
    assert culprit in verification.blocks[0].reason


def test_an_engine_that_skips_rotations_is_told_so(tmp_path):
    folder, exported = Written("llmcompressor-quip-random-matrix-unquantized").folder, tmp_path / "vectors.safetensors"
    verification = verify_model(folder, export=exported)
    assert not any("transforms" in rival.name for rival in verification.blocks[0].rivals)
    answers = Engine(load_file(folder / "model.safetensors")).answer(exported, tmp_path / "answers.safetensors")
    (verdict,) = verify_model(folder, against=answers).engine
    assert (verdict.status, verdict.mistake) == ("mismatch", SKIPPED)


def test_activation_scales_are_in_the_export_and_asked_of_an_engine(altered, tmp_path):
    path, exported = "gpt_neox.layers.0.mlp", tmp_path / "vectors.safetensors"
    source = Written("autoawq-gpt_neox").source.folder
    weights = {name.removeprefix(f"{path}."): w.float() for name, w in load_file(source / "model.safetensors").items()}
    scales = torch.linspace(0.5, 3, len(weights["dense_h_to_4h.weight"]))
    scheme = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    folder = altered(source, lambda tensors: tensors.update({f"{path}.act.scales": scales}), quantization_config=scheme)
    verify_model(folder, layers=[0], export=exported)
    vectors = load_file(exported)
    x = vectors[f"{path}.input"]
    h = gelu(linear(x, weights["dense_h_to_4h.weight"], weights["dense_h_to_4h.bias"]))
    right, wrong = (linear(v, weights["dense_4h_to_h.weight"], weights["dense_4h_to_h.bias"]) for v in (h / scales, h))
    assert (vectors[f"{path}.expected_output"] - right).norm() < 1e-5 * right.norm()
    for output, mistake in ((right, None), (wrong, SKIPPED)):
        save_file({f"{path}.input": x, f"{path}.output": output}, tmp_path / "answers.safetensors")
        (verdict,) = verify_model(folder, against=tmp_path / "answers.safetensors").engine
        assert (verdict.status, verdict.mistake) == ("mismatch" if mistake else "verified", mistake)


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "modelopt-qwen3_moe-nvfp4"])
def test_pre_quant_scales_are_asked_of_an_engine(name, altered, tmp_path):
    """With a scale of 2 before each down projection, the tool's output for the model without it has to double."""

    def add_scales(tensors):
        for key in [key for key in tensors if key.endswith("down_proj.weight")]:
            tensors[key.replace(".weight", ".pre_quant_scale")] = torch.full((2 * tensors[key].shape[1],), 2.0)

    folder, theirs = altered(Written(name).folder, add_scales), tensors_of(Written(name))
    for factor, mistake in ((2, None), (1, SKIPPED)):
        answers = {f"{MLP}.input": theirs["input"], f"{MLP}.output": factor * theirs["output"]}
        save_file(answers, tmp_path / "answers.safetensors")
        (verdict,) = verify_model(folder, against=tmp_path / "answers.safetensors").engine
        assert verdict.status == ("mismatch" if mistake else "verified")
        assert not mistake or re.match(f"{mistake}; or else, as it fits too: .* 0.5", verdict.mistake)


@pytest.mark.parametrize(("value", "status"), [(0.0, "verified"), (0.5, "unconfirmed")])
def test_gptq_biases_pass_only_if_they_are_zero(value, status, altered, tmp_path):
    def add_biases(tensors):
        for name in [name for name in tensors if name.endswith(".scales")]:
            tensors[name.replace(".scales", ".bias")] = torch.full_like(tensors[name][0], value)

    folder = altered(Written("gptqmodel-symmetric").folder, add_biases)
    verification = verify_model(folder, export=tmp_path / "vectors.safetensors")
    assert (verification.status, bool(verification.exported)) == (status, not value)
    assert not value or "bias is not zero" in verification.blocks[0].reason


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe", "mixtral"])
def test_verify_and_check_tell_whether_transformers_loads_split_experts(model_type, tmp_path, cli):
    pytest.importorskip("compressed_tensors")
    folder = Written(f"llmcompressor-{model_type}-w4a16").folder
    if model_type == "mixtral":  # llm-compressor names its experts as it does Granite's
        granite = Written("llmcompressor-granitemoe-w4a16").folder
        config = json.loads((granite / "config.json").read_text())
        config |= {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
        config["quantization_config"]["ignore"] += ["re:.*gate$"]
        tensors = load_file(granite / "model.safetensors")
        renamed = {re.sub(r"router(\.layer)?", "gate", name): values for name, values in tensors.items()}
        folder = write_checkpoint(tmp_path, config, renamed)
    _, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    is_random = any("experts" in name for name in info["missing_keys"])
    verification, checked = verify_model(folder), cli("check", folder)
    assert (verification.status, checked.code) == ("verified", 0)
    assert any("plain transformers does not load" in note for note in verification.notes) == is_random
    assert ("warning FFN205" in checked.out) == is_random
