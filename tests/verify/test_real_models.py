import pytest

pytestmark = pytest.mark.hub

SMOL, FLAN = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"


@pytest.mark.parametrize(
    ("model", "form"),
    [
        (SMOL, "swiglu"),
        (FLAN, "geglu:gelu_tanh"),
        ("answerdotai/ModernBERT-base", "geglu:gelu"),
        ("google-t5/t5-small", "plain:relu"),
        ("openai-community/gpt2", "plain:gelu_tanh"),
        ("google-bert/bert-base-uncased", "plain:gelu"),
    ],
)
def test_published_models_verify(cli, model, form):
    outcome = cli("verify", model, "--json")
    assert outcome.code == 0
    assert {(block["form"], block["origin"]) for block in outcome.json["blocks"]} == {(form, "detected")}
    assert all(rival["refuted"] for block in outcome.json["blocks"] for rival in block["rivals"])


@pytest.mark.parametrize(
    ("model", "claim", "fits"), [(FLAN, "geglu:gelu", "geglu:gelu_tanh"), (SMOL, "clamped_swiglu,limit=10", "swiglu")]
)
def test_near_misses_fail(cli, model, claim, fits):
    outcome = cli("verify", model, "--as", claim, "--json")
    assert outcome.code == 1
    assert {block["fits"] for block in outcome.json["blocks"]} == {fits}


def test_granite_verifies_with_its_router(cli):
    outcome = cli("verify", "ibm-granite/granite-3.1-1b-a400m-instruct", "--json")
    assert outcome.code == 0
    assert [block["part"] for block in outcome.json["blocks"]] == ["router", "routed_experts", "routed_sum"]
