"""Checkpoints that real quantizers wrote run as their own libraries run them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from ffn_inspect import InspectError, inspect_model, measure_activations
from ffn_inspect.activations.loading import load_model
from ffn_inspect.compute.model_code.classes import model_code
from ffn_inspect.progress import no_progress
from fixtures.readers import with_tokenizer
from fixtures.written import Written, names

TRANSFORMED = ["autoawq-gpt_neox", *names("*-spinquant-*"), *names("*-quip-*")]
RENAMED_EXPERTS = ["mlx-granitemoe-4bit", "mlx-qwen3_moe-4bit", "llmcompressor-granitemoe-w4a16"]


@pytest.mark.parametrize("name", [*TRANSFORMED, *RENAMED_EXPERTS, "bitsandbytes-gpt2-nf4"])
def test_the_model_gives_the_tools_logits(name):
    written = Written(name)
    inspection, expected = inspect_model(written.folder), written.expected()
    model = load_model(inspection, *model_code(inspection.checkpoint, False), torch.float32, False, no_progress)
    with torch.no_grad():
        logits = model(torch.from_numpy(expected["tokens"]).long()[None]).logits[0]
    theirs = torch.from_numpy(expected["logits"])
    assert (logits - theirs).norm() < 0.01 * theirs.norm()  # AutoAWQ computes in 16 bits


@pytest.fixture
def letters(tmp_path):
    """The fixtures' vocabulary is small, and these bytes have low ids."""
    (tmp_path / "letters.txt").write_text("1+2=3,4-1=3;")
    return tmp_path / "letters.txt"


def test_a_note_gives_the_basis_of_the_peaks(letters, tmp_path):
    folder = with_tokenizer(Written("llmcompressor-spinquant-r4-w4a16").folder, tmp_path / "model")
    assert any("before any rotation" in note for note in measure_activations(folder, text=letters).notes)


def test_gptq_biases_run_only_if_they_are_zero(letters, tmp_path):
    folder = with_tokenizer(Written("gptqmodel-symmetric").folder, tmp_path / "model")
    without = measure_activations(folder, text=letters).ffns
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace(".scales", ".bias")] = torch.zeros_like(tensors[name][0])
    save_file(tensors, folder / "model.safetensors")
    assert measure_activations(folder, text=letters).ffns == without
    tensors["model.layers.0.mlp.up_proj.bias"][0] = 1
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InspectError, match="bias is not zero"):
        measure_activations(folder, text=letters)


@pytest.mark.parametrize("names_own_code", [False, True])
def test_an_adapter_that_the_model_would_drop_is_refused(names_own_code, tmp_path):
    """Where the catalog has not seen the code, the adapter is an extra and not unexplained."""
    folder = with_tokenizer(Written("source-llama").folder, tmp_path / "model")
    down = "model.layers.0.mlp.down_proj"
    adapter = {f"{down}.lora_A.weight": torch.ones(2, 128), f"{down}.lora_B.weight": torch.ones(64, 2)}
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    save_file(tensors | adapter, folder / "model.safetensors")
    code = model_code(inspect_model(folder).checkpoint, False)
    if names_own_code:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": "modeling.Model"}}))
    inspection = inspect_model(folder)
    assert bool(inspection.layer_ffns[0].extra("adapter")) == names_own_code
    with pytest.raises(InspectError, match=r"would run without a part of it: .*lora_A"):
        load_model(inspection, *code, torch.float32, False, no_progress)
