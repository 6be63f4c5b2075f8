"""`diff` and `verify` in the formats of a release pipeline. Each format is read back by another library."""

import re

import pytest
import torch
from junitparser import Error, Failure, JUnitXml
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file

from fixtures.tiny import save

UP, GATE = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("up", "gate"))
HOSTILE = "a,b:c%0A\n::error::<x>&[y](z)"
ANNOTATION = r"::(error|warning|notice) title=[^:,]+::([^%]|%25|%0A)+"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    save("llama", folder)
    return folder


@pytest.fixture
def copy(source, tmp_path):
    def make(change, name="copy"):
        tensors = load_file(source / "model.safetensors")
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_bytes((source / "config.json").read_bytes())
        save_file(tensors | change(tensors), tmp_path / name / "model.safetensors")
        return tmp_path / name

    return make


def swapped(tensors):
    return {UP: tensors[GATE], GATE: tensors[UP]}


def unexplained(tensors):
    return {"model.layers.1.mlp.mystery": torch.ones(3)}


def results(outcome, kind):
    """The names and messages of the JUnit cases that came out so."""
    (suite,) = JUnitXml.fromstring(outcome.out.encode())
    return {case.name: found.message for case in suite for found in case.result if isinstance(found, kind)}


@pytest.mark.parametrize("command", ["diff", "verify"])
def test_a_pass(cli, source, command):
    line = (command, source, source) if command == "diff" else (command, source)
    junit = cli(*line, "--format", "junit")
    assert (junit.code, results(junit, Failure | Error)) == (0, {})
    assert "model.layers.0.mlp" in junit.out
    (annotation,) = cli(*line, "--format", "github").out.splitlines()
    assert annotation.startswith("::notice") and "other tensors" in annotation


def test_diff_fails_the_layer_that_differs(cli, source, copy):
    broken = copy(swapped)
    junit = cli("diff", source, broken, "--format", "junit")
    ((name, message),) = results(junit, Failure).items()
    assert (junit.code, name) == (1, "model.layers.1.mlp (dense)") and "swapped" in message
    finding, verdict = cli("diff", source, broken, "--format", "github").out.splitlines()
    assert finding.startswith("::error title=swapped::") and "model.layers.1.mlp" in finding
    assert verdict.startswith("::notice title=different::")


def test_verify_fails_a_wrong_claim(cli, source):
    line = ("verify", source, "--as", "reglu", "--all-layers", "--format")
    junit = cli(*line, "junit")
    assert junit.code == 1
    assert results(junit, Failure) == {f"model.layers.{n}.mlp (FFN)": "the model computes swiglu" for n in (0, 1)}
    finding, _ = cli(*line, "github").out.splitlines()
    assert finding.startswith("::error title=mismatch::") and "1 other part" in finding


@pytest.mark.parametrize("command", ["diff", "verify"])
def test_what_could_not_be_told_is_neither_green_nor_a_failure(cli, copy, command):
    model = copy(unexplained)
    line = (command, model, model) if command == "diff" else (command, model, "--layer", 1)
    junit = cli(*line, "--format", "junit")
    assert (junit.code, results(junit, Failure)) == (2, {})
    assert "mystery" in " ".join(results(junit, Error).values())
    assert "::error title=unconfirmed::" in cli(*line, "--format", "github").out


@pytest.mark.parametrize("command", ["diff", "verify"])
def test_a_model_that_cannot_be_read_is_in_the_report(cli, source, tmp_path, command):
    line = (command, source, tmp_path / "nowhere") if command == "diff" else (command, tmp_path / "nowhere")
    junit = cli(*line, "--format", "junit")
    assert junit.code == 2 and "nowhere" in " ".join(results(junit, Error).values())
    assert cli(*line, "--format", "github").out.startswith("::error ")


@pytest.mark.parametrize("command", ["diff", "verify"])
def test_names_stay_text(cli, source, copy, command):
    model = copy(swapped, HOSTILE)
    line = (command, source, model) if command == "diff" else (command, model, "--as", "reglu")
    assert all(re.fullmatch(ANNOTATION, each) for each in cli(*line, "--format", "github").out.splitlines())
    (suite,) = JUnitXml.fromstring(cli(*line, "--format", "junit").out.encode())
    assert "<x>&[y](z)" in suite.name
    blocks = MarkdownIt().enable("table").parse(cli(*line, "--format", "markdown").out)
    inline = [token for block in blocks for token in block.children or ()]
    assert not {token.type for token in inline} & {"link_open", "html_inline"}
    assert any("<x>&[y](z)" in token.content for token in inline)


def test_no_case_says_that_a_changed_model_passed(cli, source, copy):
    (suite,) = JUnitXml.fromstring(cli("diff", source, copy(swapped), "--format", "junit").out.encode())
    assert [case.name for case in suite if case.is_passed] == ["model.layers.0.mlp (dense)"]


def test_an_ffn_that_a_sample_left_out_does_not_pass(cli, source):
    outcome = cli("diff", source, source, "--sample", "1e-9", "--format", "junit")
    (suite,) = JUnitXml.fromstring(outcome.out.encode())
    assert (suite.tests, suite.skipped, suite.errors) == (3, 1, 1)


def test_an_annotation_names_each_cause(cli, source, copy):
    first = UP.replace(".1.", ".0.")
    changed = copy(lambda tensors: {first: tensors[first] * 2, UP: tensors[UP] * 0})
    annotation, _ = cli("diff", source, changed, "--format", "github").out.splitlines()
    assert all(words in annotation for words in ("model.layers.{0-1}.mlp", "scaled by 2", "all zero in B"))
