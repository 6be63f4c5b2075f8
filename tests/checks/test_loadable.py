"""`check` against transformers itself: what does not load, or loads with random FFNs, must not pass."""

import json
import random
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.activations import ACT2FN

from ffn_inspect import check_model
from ffn_inspect.detect.architecture import architecture_of
from ffn_inspect.detect.catalog.loading import ACTIVATION_NAMES
from ffn_inspect.detect.from_config import declared_ffns
from fixtures import tiny
from fixtures.shrink import set_path
from fixtures.small_models import deepseek, llama, moe

FFN_KEY = re.compile(
    r"intermediate_size|(?<!projector_)hidden_act|is_gated_act|act_fn|activation_function|feed_forward_proj|mlp_bias|d_ff|ffn_dim|n_inner|hidden_size"
    r"|d_model|n_embd|num_(hidden_|decoder_)?layers|coder_layers$|n_layer$|experts|norm_topk|first_k|n_group|topk_group"
)
FFN_WEIGHT = re.compile(r"\.\d+\.(mlp|ffn|feed_forward|\w+_moe|intermediate|output\.dense|fc\d|layer\.\d\.Dense)")
RENAMINGS = [
    (r"^", "transformer."),
    (r"^", "model."),
    (r"^\w+\.", ""),
    (r"^\w+\.", "transformer."),
    (r"^\w+\.", "backbone."),
    (r"\.model\.", "."),
    (r"^(language_model|vision_tower)\.(model\.)?", r"model.\1."),
    (r"^vision_tower\.", "vision_tower.vision_model."),
    (r"\.(layers?|block|h)\.1\.", r".\1.01."),
    (r"\.(layers?|block|h)\.1\.", r".\1.7."),
    (r"\.(layers?|block|h)\.(\d)", r".\1.0\2"),
    (r"\.(layers?|block|h)\.", ".blocks."),
    (r"layer\.\d\.Dense", "layer.3.Dense"),
    (r"decoder\.", "dec."),
    (r"\.(mlp|DenseReluDense|block_sparse_moe)\.", ".feed_forward."),
    (r"\.(mlp|DenseReluDense|block_sparse_moe)\.", ".other."),
    (r"\.1\.mlp\.", ".1.MLP."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.experts\.", ".local_experts."),
    (r"\.shared_experts\.", ".shared_expert."),
    (r"\.gate\.weight", ".router.weight"),
    (r"\.(down_proj|fc2|wo|w2)\.", ".out."),
    (r"\.(up_proj|fc1|wi|w3|c_fc)\.weight", r".\1.kernel"),
]


def leaves(config, prefix=""):
    for key, value in config.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        elif FFN_KEY.search(key):
            yield prefix + key, value


def other_values(value):
    if isinstance(value, str):
        return [None, value.upper(), value.title(), "", 0, [value], "squared_relu", "tanh"]
    if isinstance(value, bool):
        return [None, str(value).lower(), int(value), not value]
    if isinstance(value, int):
        return [None, float(value), str(value), True, 0, -1, value + 1, [value], 2001]
    return [0, "null"]


def mutants(config, tensors):
    for key, value in leaves(config):
        for other in other_values(value):
            changed = json.loads(json.dumps(config))
            set_path(changed, key, other)
            yield f"{key} = {other!r}", changed, tensors
    for old, new in RENAMINGS:
        renamed = {re.sub(old, new, name, count=1): tensor for name, tensor in tensors.items()}
        if renamed.keys() != tensors.keys():
            yield f"{old} -> {new}", config, renamed
    if routers := {name: t.T.contiguous() for name, t in tensors.items() if name.endswith(".gate.weight")}:
        yield "transposed router", config, tensors | routers


def loads(cls, folder):
    try:
        _, info = cls.from_pretrained(folder, output_loading_info=True)
    except Exception:
        return False
    return not any(FFN_WEIGHT.search(name) for name in info["missing_keys"])


def disagreements(model_type, folder, count=None):
    """The mutants that pass and do not load, and the renamed ones that load and do not pass."""
    cls = type(tiny.save(model_type, folder))
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    assert loads(cls, folder) and check_model(folder).status == "passed"
    cases = list(mutants(config, tensors))
    for title, changed, renamed in random.Random(model_type).sample(cases, min(count or len(cases), len(cases))):
        (folder / "config.json").write_text(json.dumps(changed))
        save_file(renamed, folder / "model.safetensors", {"format": "pt"})
        result = check_model(folder)
        # transformers takes long over thousands of layers, so it is asked only where its answer matters.
        if result.status != "failed" and not loads(cls, folder):
            yield f"missed: {title}"
        if result.status == "failed" and renamed is not tensors and loads(cls, folder):
            yield f"false alarm: {title}: {result.findings[0].message}"


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "deepseek_v3", "bert", "t5", "bart", "llava"])
def test_what_transformers_cannot_load_fails(model_type, tmp_path):
    assert list(disagreements(model_type, tmp_path, count=40)) == []


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("clip", "CLIPForImageClassification"),
        ("siglip", "SiglipForImageClassification"),
        ("siglip2", "Siglip2ForImageClassification"),
        ("whisper", "WhisperForAudioClassification"),
        ("bart", "BartForCausalLM"),
        ("t5", "T5ForTokenClassification"),
        ("llama", "LlamaForQuestionAnswering"),
        ("llama", "LlamaModel"),
        ("llava", "LlavaModel"),
        ("kyutai_speech_to_text", "KyutaiSpeechToTextModel"),
        ("prophetnet", "ProphetNetDecoder"),
        ("nemo_speechlm", "Nemotron3_5TranscribeModel"),
    ],
)
def test_other_classes_pass(model_type, name, tmp_path, clean):
    if not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    with torch.no_grad():
        getattr(transformers, name)(tiny.parse(tiny.tiny_config(model_type))).save_pretrained(tmp_path)
    clean(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "dropped", "keys", "code"),
    [
        ("t5", "decoder.", {}, "FFN220"),
        ("llava", "vision_tower.", {}, "FFN220"),
        ("gpt_oss", "router.bias", {}, "FFN224"),
        ("qwen2_moe", "shared_expert_gate", {}, "FFN224"),
        ("llama", None, {"hidden_act": "prelu"}, "FFN216"),
        ("llama", None, {"hidden_act": "xielu"}, "FFN216"),
        ("llama", None, {"rms_norm_eps": "1e-5"}, "FFN304"),
        ("llama", None, {"quantization_config": {}}, "FFN304"),
        ("mixtral", None, {"router_jitter_noise": None}, "FFN304"),
        ("llava", None, {"text_config.rms_norm_eps": "1e-5"}, "FFN304"),
        ("qwen4_text", None, {"hidden_act": "gelu", "output_gate_type": None}, "FFN304"),
    ],
)
def test_missing_parts_and_refused_keys(model_type, dropped, keys, code, tmp_path, only):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    cls = type(tiny.save(model_type, tmp_path))
    config, file = json.loads((tmp_path / "config.json").read_text()), tmp_path / "model.safetensors"
    for key, value in keys.items():
        set_path(config, key, value)
    (tmp_path / "config.json").write_text(json.dumps(config))
    kept = {name: tensor.clone() for name, tensor in load_file(file).items() if not dropped or dropped not in name}
    save_file(kept, file, {"format": "pt"})
    assert not loads(cls, tmp_path)
    only(tmp_path, code, "error")


def test_a_tower_without_its_config(tmp_path, only):
    tiny.save("llava", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["vision_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    finding = only(tmp_path, "FFN202", "error", "without vision_config")
    assert finding.expected == transformers.AutoConfig.from_pretrained(tmp_path).vision_config.hidden_size


def test_activation_names_are_those_of_transformers():
    assert set(ACT2FN) <= ACTIVATION_NAMES
    assert ACTIVATION_NAMES - set(ACT2FN) <= {"sqrtsoftplus"}  # older releases lack it


@pytest.mark.parametrize(
    ("old", "new"), [("model.", "transformer."), ("layers.1.", "layers.01."), (".mlp.", ".feed_forward.")]
)
def test_names_that_are_not_loaded(only, old, new):
    only(llama().rename(old, new), "FFN214", "error", new.strip("."), "model.layers.#.mlp")


def test_the_prefix_of_a_model_in_stages(tmp_path, only):
    tiny.save("swin", tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({f"backbone.{name}": tensor.clone() for name, tensor in load_file(file).items()}, file)
    only(tmp_path, "FFN214", "error", "backbone.")


def test_a_class_of_the_publisher_may_load_other_names(only):
    only(llama(architectures=["Wrapper"]).rename("model.", "inner.model."), "FFN214", "warning")


def test_an_unquantized_mlx_conversion_keeps_its_names(tmp_path, clean):
    folder = llama().rename("model.", "language_model.model.").save(tmp_path)
    file = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()}, file, {"format": "mlx"})
    clean(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [("hidden_act", "SiLU"), ("hidden_act", None), ("intermediate_size", None), ("intermediate_size", 64.0)],
)
def test_refused_values(only, key, value):
    assert only(llama(**{key: value}), "FFN304", "error", json.dumps(value)).keys == (key,)


def test_a_string_for_a_switch(only):
    only(llama(mlp_bias="false"), "FFN304", "error", "true or false")


def test_a_whole_float_is_still_read_as_a_size():
    [entry] = declared_ffns(architecture_of({"model_type": "llama", "hidden_size": 4096.0}))
    assert entry.hidden_size == 4096


@pytest.mark.parametrize("depth", [0, 2001, 10**9])
def test_no_layers_or_thousands(only, depth):
    only(llama(num_hidden_layers=depth), "FFN220", "error", f"num_hidden_layers = {depth}")


def test_transposed_router(only):
    model = moe()
    model.add({name: tensor.T.copy() for name, tensor in model.tensors.items() if name.endswith(".gate.weight")})
    only(model, "FFN226", "error", "[32, 12]", "[12, 32]")


@pytest.mark.parametrize(
    ("groups", "kept", "top_k", "words"),
    [(6, 1, 2, "two best"), (6, 2, 2, "two best"), (3, 1, 3, "hold 2"), (2, 3, 2, "of 2"), (0, 1, 2, "n_group = 0")],
)
def test_groups_that_cannot_work(only, groups, kept, top_k, words):
    model = deepseek(np.zeros(6, np.float32))
    model.config |= {"n_group": groups, "topk_group": kept, "num_experts_per_tok": top_k}
    only(model, "FFN304", "error", words)


def test_the_total_of_an_index(tmp_path, only, clean):
    model = tiny.build(tiny.tiny_config("llama"))
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    clean(tmp_path)
    path = tmp_path / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["metadata"]["total_parameters"] = 333
    path.write_text(json.dumps(index))
    only(tmp_path, "FFN112", "warning", "333", f"{model.num_parameters():,}")
