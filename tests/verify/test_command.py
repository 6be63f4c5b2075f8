import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fixtures.engine import Engine
from fixtures.hub_fixture import hub  # noqa: F401

MLP = "model.layers.0.mlp"
MOE = "model.layers.0.block_sparse_moe"


def test_the_screen(cli, tiny):
    outcome = cli("verify", tiny("deepseek_v4"), "--device", "cpu")
    assert (outcome.code, outcome.err) == (0, "")
    assert max(map(len, outcome.out.splitlines())) <= 80
    for words in ("✓ router", "✓ whole block", "silu(min(g, 10))", "clamp missing", " of 12", "cpu, float32"):
        assert words in outcome.out


def test_exit_codes_and_json(cli, tiny, altered):
    right = cli("verify", tiny("gemma"), "--json")
    assert (right.code, right.json["status"], right.json["schema_version"]) == (0, "verified", 1)
    assert right.json["reference"].startswith("transformers ")
    assert [error["scale"] for error in right.json["blocks"][0]["errors"]] == [0.1, 1, 3, 10, 40]
    wrong = cli("verify", tiny("gemma"), "--as", "geglu:gelu")
    assert wrong.code == 1
    assert "the model computes geglu:gelu_tanh" in wrong.out
    assert cli("verify", altered(tiny("gemma"), model_type="unheard_of")).code == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "tpu"], "no device 'tpu'"),
        (["--device", "cuda:99"], "cannot use cuda:99"),
        (["--as", "geglu"], "several activations"),
        (["--layer", "0", "--all-layers"], "give only one"),
        (["--precision", "float16"], "goes with --against"),
        (["--against", "absent.safetensors"], "there is no file"),
        (["--export", "absent/vectors.safetensors"], "there is no folder"),
    ],
)
def test_bad_options(cli, tiny, options, message):
    outcome = cli("verify", tiny("llama"), *options)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


def test_a_config_alone_has_nothing_to_verify(cli, tiny, altered):
    outcome = cli("verify", altered(tiny("llama"), dict.clear))
    assert outcome.code == 2
    assert "no weights" in outcome.err


def test_the_exported_file(cli, tiny, tmp_path):
    file = tmp_path / "vectors.safetensors"
    for _ in range(2):  # an earlier export may be replaced
        assert cli("verify", tiny("mixtral"), "--export", file).code == 0
    assert list(tmp_path.iterdir()) == [file]
    tensors, metadata = load_file(file), safe_open(file, "pt").metadata()
    fields = ["expected_output", "expected_router_experts", "expected_router_weights", "input", "router_input"]
    assert sorted(tensors) == [f"{MOE}.{field}" for field in fields]
    assert (metadata["format"], metadata["format_version"]) == ("ffn-inspect-vectors", "1")
    assert json.loads(metadata["blocks"])[MOE]["forms"]["routed_experts"] == "swiglu"
    x = tensors[f"{MOE}.input"]
    assert x.bfloat16().float().equal(x) and x.half().float().equal(x)


def test_expected_outputs_are_those_of_the_whole_model_in_transformers(cli, tiny, tmp_path):
    from transformers import AutoModel

    cli("verify", tiny("qwen2_moe"), "--layer", 1, "--export", tmp_path / "vectors.safetensors")
    tensors = load_file(tmp_path / "vectors.safetensors")
    with torch.no_grad():
        y = AutoModel.from_pretrained(tiny("qwen2_moe")).layers[1].mlp(tensors["model.layers.1.mlp.input"][None])[0]
    assert ((y - tensors["model.layers.1.mlp.expected_output"]).norm(dim=-1) < 1e-5 * y.norm(dim=-1)).all()


def test_export_never_replaces_or_shadows_a_checkpoint(cli, tiny, altered):
    folder = altered(tiny("llama"))
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    for name in ("weights.safetensors", "config.json", "model.safetensors", "."):
        assert cli("verify", folder / "weights.safetensors", "--export", folder / name).code == 2
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_mismatch_is_not_exported(cli, tiny, tmp_path):
    outcome = cli("verify", tiny("llama"), "--as", "reglu", "--export", tmp_path / "vectors.safetensors")
    assert (outcome.code, list(tmp_path.iterdir())) == (1, [])
    assert "was not exported" in outcome.out


X = torch.ones(3, 64)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{MLP}.input": X, f"{MLP}.result": X}, "holds no outputs of an engine"),
        ({f"{MLP}.output": X}, "is [3, 64], where [25, 64] was expected"),
        ({f"{MLP}.router_weights": X}, f"lacks {MLP}.router_experts"),
        ({"h.0.mlp.input": X, "h.0.mlp.output": X}, "has no FFN h.0.mlp"),
        ({f"{MLP}.input": X, f"{MLP}.output": X.T}, "is [64, 3], where [3, 64] was expected"),
        ({f"{MLP}.input": X[:0], f"{MLP}.output": X[:0]}, "from 1 to 4,096 tokens"),
        ({f"{MLP}.input": X / 0, f"{MLP}.output": X}, "input is not finite"),
        ({f"{MLP}.input": X, f"{MLP}.output": X.int()}, "must be float64"),
        ({f"{MLP}.input": X, f"{MLP}.shared": X}, "a part that this block does not have"),
    ],
)
def test_a_bad_answer_gets_one_clear_error(cli, tiny, tmp_path, tensors, message):
    save_file({name: x.clone().contiguous() for name, x in tensors.items()}, tmp_path / "answers.safetensors")
    outcome = cli("verify", tiny("llama"), "--against", tmp_path / "answers.safetensors")
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


def test_a_later_format_version_or_a_broken_file_is_refused(cli, tiny, tmp_path):
    file = tmp_path / "answers.safetensors"
    save_file({f"{MLP}.output": X}, file, {"format": "ffn-inspect-vectors", "format_version": "2"})
    assert "format version 2" in cli("verify", tiny("llama"), "--against", file).err
    file.write_bytes(file.read_bytes()[:-9])
    assert "cannot read" in cli("verify", tiny("llama"), "--against", file).err


def test_a_block_that_the_engine_skipped_is_not_passed(cli, tiny, tmp_path):
    file = tmp_path / "vectors.safetensors"
    cli("verify", tiny("llama"), "--all-layers", "--export", file)
    tensors = load_file(file)
    save_file(tensors | {f"{MLP}.output": tensors[f"{MLP}.expected_output"].clone()}, tmp_path / "answers.safetensors")
    outcome = cli("verify", tiny("llama"), "--against", tmp_path / "answers.safetensors", "--json")
    assert (outcome.code, outcome.json["engine"][0]["status"]) == (2, "verified")
    assert "model.layers.1.mlp, for which the engine gave no output" in outcome.json["not_covered"]


def test_the_file_example_in_the_porting_guide(cli, tiny, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs" / "porting.md").read_text()
    script = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[-1]
    folder = tiny("llama")
    monkeypatch.chdir(tmp_path)
    assert cli("verify", folder, "--export", "vectors.safetensors").code == 0
    exec(script, {"engine": Engine(load_file(folder / "model.safetensors"))})
    assert cli("verify", folder, "--against", "answers.safetensors").code == 0


def test_weights_are_asked_for_before_torch_is_imported(tiny, hub, tmp_path):  # noqa: F811
    script = """
import sys, threading
from ffn_inspect import verify
start = sys.modules["ffn_inspect.verify.start"]
read, started = start.read_case, threading.Event()
start.read_case = lambda *arguments, **keywords: (started.set(), read(*arguments, **keywords))[1]

class Stop:
    def find_spec(self, name, *_):
        if name.startswith("torch."):
            sys.exit(0 if started.wait(30) else 1)

sys.meta_path.insert(0, Stop())
verify.verify_model("org/llama")
sys.exit(1)
"""
    hub.add("org/llama", tiny("llama"))
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
