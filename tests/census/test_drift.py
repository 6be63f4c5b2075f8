"""The committed catalog against the installed transformers, on a sample that has each kind of rule."""

from importlib.metadata import version

import pytest
from transformers import CONFIG_MAPPING

from ffn_inspect.detect.catalog import entries_for, entry_for, model_types
from tools.census.ffns import measure
from tools.census.score import score

SAMPLE = [
    *("llama", "bert", "bart", "gpt2", "bloom", "t5", "gemma", "openai-gpt", "xlm", "dinov2", "modernbert", "gte"),
    *("mixtral", "dbrx", "gpt_oss", "deepseek_v4", "bailing_hybrid", "inkling2", "nemotron_h", "qwen3_vl_moe"),
    *("llava", "bitnet", "falcon_h1"),
]


@pytest.fixture(params=SAMPLE)
def model_type(request):
    if request.param not in CONFIG_MAPPING:
        pytest.skip("this transformers is older than the type")
    return request.param


def test_measuring_again_gives_the_committed_row(model_type):
    entry = entry_for(model_type)
    if version("transformers") not in entry.source:
        pytest.skip("the catalog was measured in another release, whose layouts may differ")
    assert tuple(measure(model_type)) == entry.sites


def test_detection_agrees_with_what_the_model_is_seen_to_compute(model_type):
    outcomes = score(model_type)
    assert not outcomes.pop("type renamed").catalog_was_wrong
    assert len(outcomes) >= 3
    assert {condition: outcome.faults for condition, outcome in outcomes.items() if outcome.faults} == {}


def test_no_place_is_both_measured_and_written():
    for entries in map(entries_for, model_types()):
        places = [at for entry in entries for at in {site.at for site in entry.sites}]
        assert len(places) == len(set(places))
