"""The committed catalog against the installed transformers, on a sample that has each kind of rule."""

from importlib.metadata import version

import pytest
from msgspec.structs import replace
from transformers import CONFIG_MAPPING

from ffn_inspect.detect import architecture
from ffn_inspect.detect.catalog import Setting, entries_for, entry_for
from fixtures.catalog import model_types
from tools.census.ffns import measure
from tools.census.score import score

SAMPLE = [
    *("llama", "bert", "bart", "gpt2", "bloom", "t5", "gemma", "openai-gpt", "xlm", "dinov2", "modernbert", "gte"),
    *("mixtral", "dbrx", "gpt_oss", "deepseek_v4", "bailing_hybrid", "inkling2", "nemotron_h", "qwen3_vl_moe"),
    *("llava", "bitnet", "falcon_h1", "qwen4_text", "ibert"),
]
# Their keys, names and shapes tell all, so the general rules must be right without the catalog.
TOLD_BY_THEIR_KEYS = {"llama", "bert", "bart", "gpt2", "t5", "dinov2", "mixtral", "llava", "qwen4_text", "ibert"}
# Their activation is hard-coded or oddly spelt, so the general rules cannot be right.
KNOWN_ONLY_TO_THE_CATALOG = {"bloom", "openai-gpt", "xlm"}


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
    renamed = outcomes.pop("type renamed")
    if model_type in TOLD_BY_THEIR_KEYS:
        assert renamed.faults == []
    if model_type in KNOWN_ONLY_TO_THE_CATALOG:
        assert renamed.faults
    assert outcomes.keys() == {"as saved", "resaved", "activation changed", "activation deleted"}
    assert {condition: outcome.faults for condition, outcome in outcomes.items() if outcome.faults} == {}


def test_the_score_catches_a_wrong_row(monkeypatch):
    [entry] = entries_for("llama")
    hard_coded = tuple(replace(site, activation=Setting(default="silu")) for site in entry.sites)
    rows = {"llama": (replace(entry, sites=hard_coded),)}
    monkeypatch.setattr(architecture, "entries_for", lambda model_type: rows.get(model_type, ()))
    wrong = [condition for condition, outcome in score("llama").items() if outcome.catalog_was_wrong]
    assert wrong == ["activation changed"]


def test_the_score_counts_a_catalog_answer_that_it_cannot_observe():
    outcome = score("pegasus_x")["as saved"]
    assert (outcome.catalog_unconfirmed, outcome.catalog_was_wrong) == (True, False)


def test_no_place_is_both_measured_and_written():
    for entries in map(entries_for, model_types()):
        places = [at for entry in entries for at in {site.at for site in entry.sites}]
        assert len(places) == len(set(places))
