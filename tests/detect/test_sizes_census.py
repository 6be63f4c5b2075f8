"""The catalog's sizes against the installed transformers, on a sample."""

import json

import pytest
import transformers

from ffn_inspect.detect.catalog import data_file
from ffn_inspect.detect.catalog.sizes import sizes_for
from fixtures.tiny import tiny_config
from tools.census.sizes import measure
from tools.census.sizes_score import compare, score

SAMPLE = ["llama", "gpt2", "t5", "deepseek_v3", "jamba", "nemotron_h", "llama4", "whisper"]

pytestmark = pytest.mark.skipif(
    not json.loads(data_file("sizes.json"))["source"].endswith(transformers.__version__),
    reason="the catalog was measured in another release of transformers",
)


@pytest.mark.parametrize("model_type", SAMPLE)
def test_rows_have_not_drifted(model_type):
    assert tuple(measure(model_type)) == sizes_for(model_type)


@pytest.mark.parametrize("model_type", SAMPLE)
def test_no_sure_value_is_wrong_with_keys_changed_or_deleted(model_type):
    outcomes = score(model_type)
    assert [fault for each in outcomes.values() for outcome in each for fault in outcome.wrong] == []
    assert outcomes["tiny"][0].is_complete


@pytest.mark.parametrize("adjusted", [True, False])
def test_lfm2_adjusts_the_width_as_transformers_does(adjusted):
    keys = {"block_auto_adjust_ff_dim": adjusted, "intermediate_size": 1000, "block_multiple_of": 48}
    assert compare(tiny_config("lfm2") | keys).is_complete


def test_gemma_4_doubles_the_width_as_transformers_does():
    config = tiny_config("gemma4_text", num_hidden_layers=6, layer_types=["full_attention"] * 6)
    assert compare(config | {"use_double_wide_mlp": True, "num_kv_shared_layers": 2}).is_complete
