import json
import subprocess
import sys

import pytest

from fixtures.checkpoints import write_checkpoint

CONTRACT = "stack layers role mtp form activation constants formula hidden_size intermediate_size experts"
CONTRACT += " experts_per_token fused extras basis evidence"


def mlp(path, width=128, dtype="BF16"):
    shapes = {"gate_proj": (width, 64), "up_proj": (width, 64), "down_proj": (64, width)}
    return {f"{path}.{name}.weight": (dtype, shape) for name, shape in shapes.items()}


def dense(folder, widths=(128, 128), **keys):
    config = {"model_type": "llama", "hidden_act": "silu", "hidden_size": 64, "num_hidden_layers": len(widths)}
    tensors = {name: t for at, width in enumerate(widths) for name, t in mlp(f"model.layers.{at}.mlp", width).items()}
    return write_checkpoint(folder, config | keys, tensors)


@pytest.fixture
def moe(tmp_path):
    """3 dense layers, one with no FFN, 8 MoE layers and one for MTP."""
    config = {"model_type": "deepseek_v3", "hidden_size": 64, "num_hidden_layers": 12, "num_nextn_predict_layers": 1}
    tensors = {"model.layers.3.input_layernorm.weight": ("BF16", (64,))}
    for layer in range(3):
        tensors |= mlp(f"model.layers.{layer}.mlp")
    for path in (f"model.layers.{layer}.mlp" for layer in range(4, 13)):
        tensors |= mlp(f"{path}.shared_experts", 32) | {f"{path}.gate.weight": ("BF16", (16, 64))}
        for expert in range(16):
            tensors |= mlp(f"{path}.experts.{expert}", 32)
    return write_checkpoint(tmp_path / "moe", config | {"n_routed_experts": 16, "num_experts_per_tok": 4}, tensors)


def fits(out, lines):
    return len(out.splitlines()) <= lines and max(map(len, out.splitlines())) <= 80


def test_a_dense_model_is_one_screen(cli, tmp_path):
    code, out, err = cli(dense(tmp_path))
    assert (code, err) == (0, "")
    assert all(fact in out for fact in ("SwiGLU", "catalog", "h = silu(g) · u", "49.2K", 'hidden_act = "silu"'))
    assert fits(out, 24)


def test_a_mixture_has_roles_a_router_and_a_map(cli, moe):
    out = cli(moe).out
    assert "▄▄▄·██████ ██░" in out
    assert all(fact in out for fact in ("routed", "shared", "MTP routed", "4 of 16", "sigmoid, top 4"))
    assert out.count("h = silu(g) · u") == 1
    assert fits(out, 45)


def test_json_keeps_the_contract(cli, moe):
    answer = cli("show", moe, "--json").json
    assert (answer["schema_version"], answer["revision"], answer["model_type"]) == (1, None, "deepseek_v3")
    assert all(set(CONTRACT.split()) <= set(entry) for entry in answer["ffns"])
    routed = next(entry for entry in answer["ffns"] if entry["role"] == "routed_experts" and not entry["mtp"])
    assert (routed["layers"], routed["experts"], routed["experts_per_token"]) == (list(range(4, 12)), 16, 4)
    assert routed["router"]["score"] == "sigmoid"
    assert answer["params"]["mtp"] == 17 * 3 * 64 * 32 + 16 * 64


def test_an_unknown_form_is_an_answer_with_its_reason(cli, tmp_path):
    folder = dense(tmp_path, model_type="unheard_of", hidden_act=None)
    outcome = cli(folder, "--format", "json")
    (entry,) = outcome.json["ffns"]
    assert (outcome.code, entry["form"]) == (0, "unknown")
    assert entry["doubts"] and set(entry["doubts"]) <= set(entry["evidence"])
    assert "Doubts" in cli(folder).out


def test_a_model_without_ffns_says_why(cli, tmp_path):
    folder = write_checkpoint(tmp_path, {"model_type": "mamba"}, {"layers.0.norm.weight": ("F32", (8,))})
    assert "no FFN found" in cli(folder).out
    assert "no FFN found" in cli(folder, "--json").json["notes"][0]


def test_dozens_of_widths_stay_short(cli, tmp_path):
    out = cli(dense(tmp_path, widths=range(128, 128 + 8 * 40, 8))).out
    assert "128…440" in out
    assert "39: 440" in " ".join(out.split())
    assert fits(out, 24)


def test_models_stand_side_by_side_and_a_bad_one_hides_no_other(cli, tmp_path, moe):
    code, out, err = cli(dense(tmp_path / "dense"), tmp_path / "absent", moe)
    assert code == 2
    assert "absent" in err
    assert any(line.split() == ["type", "llama", "deepseek_v3"] for line in out.splitlines())
    assert fits(cli(*[moe] * 7).out, 99)


def test_json_is_a_line_a_model(cli, tmp_path, moe):
    lines = cli(dense(tmp_path / "dense"), moe, "--json").out.splitlines()
    assert [json.loads(line)["model_type"] for line in lines] == ["llama", "deepseek_v3"]


def test_names_stay_text(cli, tmp_path):
    folder = write_checkpoint(tmp_path, {"model_type": "[red]\x1b[2J"}, mlp("\x1b]0;x\x07.layers.0.mlp"))
    for out in (cli(folder).out, cli(folder, folder).out, cli("params", folder, "--by-layer").out):
        assert "\x1b" not in out
        assert "[red]" in out


def test_unrecognised_tensors_are_shown(cli, tmp_path):
    tensors = mlp("model.layers.0.mlp") | {"model.layers.0.mlp.extra_proj.weight": ("F32", (7, 9))}
    folder = write_checkpoint(tmp_path, {"model_type": "llama"}, tensors)
    assert "extra_proj.weight [7, 9]" in cli(folder).out


@pytest.mark.parametrize(("width", "sizes"), [(29568, [1]), (1536, [1, 2, 4]), (1024, [1, 2, 4, 8])])
def test_tensor_parallel_sizes_keep_scale_groups_whole(cli, tmp_path, width, sizes):
    tensors = {}
    for name, (outputs, inputs) in {"gate": (width, 128), "up": (width, 128), "down": (128, width)}.items():
        stem = f"model.layers.0.mlp.{name}_proj"
        tensors[f"{stem}.qweight"] = "I32", (inputs, outputs // 8)
        tensors[f"{stem}.qzeros"] = "I32", (inputs // 128, outputs // 8)
        tensors[f"{stem}.scales"] = "F16", (inputs // 128, outputs)
    scheme = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    folder = write_checkpoint(tmp_path, {"model_type": "qwen2", "quantization_config": scheme}, tensors)
    assert cli(folder, "--json").json["ffns"][0]["tensor_parallel"] == sizes


def test_json_imports_nothing_heavy(tmp_path):
    script = (
        "import sys; from ffn_inspect.cli.app import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    )
    run = subprocess.run([sys.executable, "-c", script, dense(tmp_path), "--json"], capture_output=True, text=True)
    assert json.loads(run.stdout)["ffns"]
    assert not {"rich", "torch", "numpy", "transformers", "huggingface_hub"} & set(run.stderr.split())


def test_long_names_break_after_a_hyphen(cli, tiny, tmp_path):
    names = [f"some-publisher--Model{number}-Instruct-Preview" for number in range(3)]
    for name in names:
        (tmp_path / name).symlink_to(tiny("llama"))
    first, second, *_ = cli(*(tmp_path / name for name in names)).out.splitlines()
    assert (first.split()[0], second.split()[0]) == ("some-publisher--", "Model0-Instruct-")
