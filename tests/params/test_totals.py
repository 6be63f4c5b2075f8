"""Totals against transformers' own count and against published figures."""

import json

import pytest
import torch
import transformers
from msgspec.json import encode
from safetensors.torch import load_file, save_file

from ffn_inspect import count_params
from ffn_inspect.detect.catalog.parameters import facts_for
from fixtures.checkpoints import dtype_name, write_checkpoint
from fixtures.quantized import LAYOUTS, quantize_checkpoint
from fixtures.tiny import build, parse, tiny_config
from tools.census import parameters
from tools.census.parameters_score import score

# Between them: ties, several copies, buffers, batch norm, parameters that are not saved, towers and experts.
TYPES = ["gpt2", "t5", "bert", "bart", "marian", "deepseek_v3", "llava", "resnet", "qwen3_vl_moe", "pop2piano"]


def stored_whole(folder, model_type, extra=None, **overrides):
    """Every name of a model's state, tied copies included, and the model's own count."""
    config = tiny_config(model_type, **overrides)
    model = build(config, device="meta")
    tensors = {name: (dtype_name(t), t.shape) for name, t in parameters.on_disk(model, model.state_dict()).items()}
    return write_checkpoint(folder, config, tensors | (extra or {})), model.num_parameters()


def steps(report):
    return {step.kind: step.count for step in report.reconciliation}


@pytest.mark.parametrize("model_type", TYPES)
def test_total_is_transformers_count(model_type):
    outcomes = score(model_type)
    for condition in ("as saved", "tied copies stored"):
        ours, theirs = outcomes[condition]
        assert ours == theirs, condition


@pytest.mark.parametrize("model_type", ["gpt2", "bert", "marian", "deepseek_v3", "llama"])
def test_catalog_has_not_drifted(model_type):
    assert encode(parameters.measure(model_type)) == encode(facts_for(model_type))


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_neox", "falcon", "llava"])
@pytest.mark.parametrize("tied", [True, False])
def test_a_stored_head_counts_only_if_untied(tmp_path, model_type, tied):
    folder, expected = stored_whole(tmp_path, model_type, tie_word_embeddings=tied)
    report = count_params(folder)
    assert report.total == expected
    assert (report.stored.count > report.total) == tied


@pytest.mark.parametrize("model_type", ["gemma2", "llama"])
def test_without_the_key_the_default_of_the_type_rules(tmp_path, model_type):
    folder, expected = stored_whole(tmp_path, model_type)
    config = json.loads((folder / "config.json").read_text())
    del config["tie_word_embeddings"]
    assert count_params(write_checkpoint(folder, config, {})).total == expected


def test_t5_with_a_head_of_its_own_keeps_one_copy_of_the_embeddings(tmp_path):
    folder, tied_count = stored_whole(tmp_path, "t5", tie_word_embeddings=False)
    config = json.loads((folder / "config.json").read_text())
    assert count_params(folder).total == tied_count + config["vocab_size"] * config["d_model"]


def test_buffers_of_old_files_are_left_out(tmp_path):
    old = {
        "transformer.h.0.attn.bias": ("F32", (1, 1, 8, 8)),
        "transformer.h.0.attn.masked_bias": ("F32", ()),
        "transformer.h.0.attn.rotary_emb.inv_freq": ("F32", (4,)),
        "transformer.position_ids": ("I64", (1, 8)),
    }
    folder, expected = stored_whole(tmp_path, "gpt2", old)
    report = count_params(folder)
    assert (report.total, steps(report)["buffer"]) == (expected, -(64 + 1 + 4 + 8))


def test_a_head_that_the_class_does_not_load_is_left_out(tmp_path):
    folder, expected = stored_whole(tmp_path, "bert", {"bert.pooler.dense.weight": ("F32", (64, 64))})
    report = count_params(folder)
    assert (report.total, steps(report)["unused"]) == (expected, -64 * 64)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_quantized_model_counts_as_its_original(tiny, tmp_path, layout):
    model_type = "gpt_oss" if layout == "mxfp4_gpt_oss" else "mixtral"
    source = tiny(model_type, intermediate_size=96)
    quantize_checkpoint(source, tmp_path, layout)
    original, quantized = count_params(source), count_params(tmp_path)
    assert quantized.total == build(tiny_config(model_type, intermediate_size=96), device="meta").num_parameters()
    assert (quantized.parts, quantized.active) == (original.parts, original.active)
    assert steps(quantized)["scales"] < 0
    assert sum(steps(quantized).values()) == quantized.total
    assert quantized.bits_per_weight < original.bits_per_weight == 32


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "total"), [("openai-community/gpt2", 124_439_808), ("google/flan-t5-small", 76_961_152)]
)
def test_published_totals(model, total):
    assert count_params(model).total == total


@pytest.mark.parametrize(
    ("model_type", "architecture", "name"),
    [
        ("bert", "BertForTokenClassification", "bert.pooler.dense.weight"),
        ("roberta", "RobertaForSequenceClassification", "roberta.pooler.dense.weight"),
        ("t5", "T5ForConditionalGeneration", "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"),
    ],
)
def test_what_older_releases_saved_in_vain_is_left_out(tmp_path, model_type, architecture, name):
    model = getattr(transformers, architecture)(parse(tiny_config(model_type)))
    model.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({key: t.clone() for key, t in load_file(file).items()} | {name: torch.zeros(64, 64)}, file)
    assert count_params(tmp_path).total == model.num_parameters()
