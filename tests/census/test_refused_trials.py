"""A trial that transformers refuses is no evidence that a key is ignored."""

import json

import pytest
from transformers import CONFIG_MAPPING

from ffn_inspect import inspect_model, verify_model
from fixtures import tiny_overrides
from fixtures.tiny import parse, tiny_config
from tools.census import ffns, routers, sizes, trials

QWEN4 = {
    **dict.fromkeys(["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"], ""),
    **dict.fromkeys(["qwen4", "qwen4_moe", "qwen4_exp"], "text_config."),
}


def skip_unless_installed(model_type):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("this transformers is older than the type")


def declared(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return inspect_model(folder)


def refuse_changes_of(monkeypatch, key, usual):
    build = trials.build_to_observe

    def strict_build(config):
        if config.get(key, usual) != usual:
            raise ValueError(f"{key} must be {usual}")
        return build(config)

    monkeypatch.setattr(trials, "build_to_observe", strict_build)


@pytest.mark.parametrize(("model_type", "prefix"), QWEN4.items())
def test_qwen4_follows_hidden_act(tiny, model_type, prefix):
    folder = tiny(model_type, **{f"{prefix}hidden_act": "gelu", f"{prefix}output_gate_type": "sigmoid"})
    verification = verify_model(folder)
    text = [ffn for ffn in verification.inspection.ffns if ffn.tower == "text"]
    assert {(ffn.form.name, ffn.form.activation, ffn.basis) for ffn in text} == {("geglu", "gelu", "catalog")}
    assert verification.status == "verified"


def test_an_activation_key_that_cannot_be_varied_is_recorded(monkeypatch):
    skip_unless_installed("qwen4_text")
    monkeypatch.delitem(tiny_overrides.AFTER_SHRINKING, "qwen4_text")
    [site] = ffns.measure("qwen4_text")
    assert site.assumes == {"hidden_act": "silu"}


def test_an_activation_key_that_is_seen_to_be_ignored_is_not():
    [site] = ffns.measure("bloom")
    assert (site.activation.keys, site.assumes) == ((), {})


@pytest.mark.parametrize(
    ("model_type", "key", "usual"), [("gpt_oss", "swiglu_limit", 7.0), ("xlm", "gelu_activation", True)]
)
def test_a_constant_or_a_switch_that_cannot_be_varied_is_recorded(monkeypatch, model_type, key, usual):
    if not hasattr(CONFIG_MAPPING[model_type](), key):
        pytest.skip(f"in this transformers, {model_type} has no {key}")
    refuse_changes_of(monkeypatch, key, usual)
    [site] = ffns.measure(model_type)
    assert site.assumes == {key: usual}


@pytest.mark.parametrize(("model_type", "usual"), [("ibert", "gelu"), ("neomme", "relu2")])
def test_only_the_activation_that_was_seen_is_answered(tmp_path, model_type, usual):
    skip_unless_installed(model_type)
    config = tiny_config(model_type)
    assert {(ffn.form.activation, ffn.basis) for ffn in declared(tmp_path, config).ffns} == {(usual, "catalog")}
    [ffn] = declared(tmp_path, config | {"hidden_act": "relu"}).ffns
    assert (ffn.basis, ffn.ignored_keys) == ("unknown", ())
    assert 'could not be measured with hidden_act = "relu"' in ffn.doubts[0]


def test_a_router_switch_that_is_refused_forfeits_the_catalog(tmp_path):
    skip_unless_installed("laguna")
    key = "moe_apply_router_weight_on_input"
    config = tiny_config("laguna")
    with pytest.raises(NotImplementedError):
        parse(config | {key: True})
    assert [row["when"] for row in routers.measure("laguna")] == [{key: False}]
    assert {mixture.basis for mixture in declared(tmp_path, config).mixtures} == {"catalog"}
    assert "catalog" not in {mixture.basis for mixture in declared(tmp_path, config | {key: True}).mixtures}


def test_a_size_key_that_is_refused_is_recorded():
    skip_unless_installed("gemma4_assistant")
    [row] = sizes.measure("gemma4_assistant")
    assert row.assumes["intermediate_size"]["text_config.enable_moe_block"] == (False, None)
