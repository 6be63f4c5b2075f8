import json
import math

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffn_inspect.views.data.json_lines import json_line
from fixtures.small_models import llama, normal

FORMATS = {
    "show": ("text", "json", "html"),
    "params": ("text", "json", "csv", "markdown", "html"),
    "check": ("text", "json", "markdown", "junit", "sarif", "github"),
    "diff": ("text", "json", "html", "markdown", "junit", "github"),
}
VIEWS = [(command, format) for command, formats in FORMATS.items() for format in formats]
INVISIBLE = "\x7f\x85\x9b\u202e\u2028\u2066\u200b\u3164\ufe0f\ufeff\uffff\U000e0041"


def outputs(cli, command, format, model):
    """Of one model, and of two."""
    lines = [(model, model)] if command == "diff" else [(model,), (model, model)]
    return [cli(command, *models, "--format", format) for models in lines]


@pytest.mark.parametrize(("command", "format"), VIEWS)
def test_notes_are_shown(tmp_path, cli, command, format):
    for outcome in outputs(cli, command, format, llama().save(tmp_path) / "model.safetensors"):
        assert "used the config.json beside it" in " ".join((outcome.err if format == "csv" else outcome.out).split())


@pytest.mark.parametrize(("command", "format"), VIEWS)
def test_invisible_characters_are_spelled_out(tmp_path, cli, command, format):
    model = llama(hidden_act=f"a{INVISIBLE}\ud800").rename("model.layers", f"m{INVISIBLE}.layers")
    model.config["model_type"] = f"t{INVISIBLE}\ud800"
    model.add({f"m{INVISIBLE}.layers.0.mlp.x{INVISIBLE}": normal(3, 3)})
    for outcome in outputs(cli, command, format, model.save(tmp_path / f"n{INVISIBLE}\udcff")):
        assert "u202e" in outcome.out
        assert not set(outcome.out + outcome.err) & set(f"{INVISIBLE}\ud800\udcff")
        if format == "json":
            assert all(map(msgspec.json.decode, outcome.out.splitlines()))


@given(st.text(st.characters(codec="utf-8") | st.sampled_from(INVISIBLE + '"\\')))
def test_json_keeps_every_string(words):
    line = json_line({"names": {words: [words, math.nan]}})
    assert line.isprintable()
    assert json.loads(line)["names"] == {words: [words, None]}
