"""The router catalog, and the layers computed from it, against the installed transformers."""

from importlib.metadata import version

import msgspec
import pytest
from msgspec.structs import replace
from transformers import CONFIG_MAPPING

from ffn_inspect.detect.catalog.routers import Router, routers_for
from tools.census.routers import measure
from tools.census.routers_score import score

MEASURED = ("mixtral", "deepseek_v2", "deepseek_v3", "deepseek_v4", "cohere2_moe", "laguna", "kolibri1", "axk1", "axk2")
WRITTEN = ("llama4_text", "gemma4_text", "jetmoe", "phimoe")


def skip_unless_installed(model_type):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("this transformers is older than the type")


def skip_unless_measured_here():
    if version("transformers") not in routers_for("mixtral")[0].source:
        pytest.skip("the catalog was measured in another release")


@pytest.mark.parametrize("model_type", MEASURED)
def test_measuring_again_gives_the_committed_rows(model_type):
    skip_unless_measured_here()
    measured = msgspec.convert(measure(model_type), list[Router])
    assert measured == [replace(row, source="") for row in routers_for(model_type)]


@pytest.mark.parametrize("model_type", [*MEASURED, *WRITTEN, "qwen2_moe", "gpt_oss"])
def test_whole_layers_match_transformers_whatever_the_keys_say(model_type):
    skip_unless_installed(model_type)
    outcomes = score(model_type)
    assert {(o.verdict, o.basis) for o in outcomes if o.condition in ("as saved", "resaved")} == {("whole", "catalog")}
    assert any(o.condition == "keys changed" and o.basis == "catalog" for o in outcomes)
    assert [o for o in outcomes if o.basis == "catalog" and o.verdict != "whole"] == []
