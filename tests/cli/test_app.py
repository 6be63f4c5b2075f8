"""What the command line does whatever the command."""

import os
import subprocess
import sys

import pytest

import ffn_inspect
from ffn_inspect.cli.app import COMMANDS


def process(*arguments, program=("-m", "ffn_inspect"), **environment):
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | environment, check=False)


def test_version(cli):
    assert cli("--version") == (0, f"ffn-inspect {ffn_inspect.__version__}\n", "")


def test_help_lists_every_command(cli):
    outcome = cli("--help")
    assert outcome.code == 0
    assert all(f" {command} " in outcome.out for command in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_json(cli, command):
    outcome = cli(command, "-h")
    assert outcome.code == 0
    assert "--json" in outcome.out


def test_a_model_alone_is_shown(cli, tiny):
    assert cli("--json", tiny("llama")) == cli("show", tiny("llama"), "--json")


def test_a_usage_error_is_exit_2_on_stderr(cli):
    outcome = cli("show", "--no-such-option")
    assert (outcome.code, outcome.out) == (2, "")
    assert "--no-such-option" in outcome.err


def test_one_unreadable_model_does_not_hide_the_others(cli, tiny, tmp_path):
    outcome = cli(tmp_path / "absent", tiny("llama"), "--json")
    assert (outcome.code, outcome.json["model_type"]) == (2, "llama")
    assert outcome.err.startswith("error: ")


@pytest.mark.parametrize("command", ["verify", "activations"])
def test_the_missing_extra_is_one_line(cli, tiny, monkeypatch, command):
    folder = tiny("llama")
    monkeypatch.setattr("ffn_inspect.errors.find_spec", lambda package: None)
    outcome = cli(command, folder)
    assert outcome.code == 2
    assert outcome.err.count("\n") == 1
    assert "ffn-inspect[verify]" in outcome.err


@pytest.mark.parametrize("command", ["verify", "activations"])
def test_an_old_transformers_is_one_error(cli, tmp_path, monkeypatch, command):
    monkeypatch.setattr("importlib.metadata.version", lambda package: "4.57.6")
    outcome = cli(command, tmp_path)
    assert outcome.code == 2
    assert outcome.err.startswith(f"error: {command} needs transformers 5.17 or later, and 4.57.6 is installed\n")


@pytest.mark.parametrize("command", ["show", "params", "check"])
def test_reading_headers_imports_nothing_heavy(tiny, command):
    result = process(command, tiny("mixtral"), program=("-X", "importtime", "-m", "ffn_inspect"))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "msgspec" in imported
    assert not imported & {"torch", "transformers", "numpy", "huggingface_hub", "jinja2"}


@pytest.mark.parametrize(
    ("environment", "coloured"),
    [({}, False), ({"FORCE_COLOR": "1"}, True), ({"FORCE_COLOR": "1", "NO_COLOR": "1"}, False)],
)
def test_colour(tiny, environment, coloured):
    result = process(tiny("llama"), TERM="xterm", PYTHONIOENCODING="ascii", **environment)
    assert "SwiGLU" in result.stdout
    assert any(f"{code}m" in result.stdout for code in ("[32", ";32", "[36", ";36")) is coloured


def test_a_closed_pipe_is_no_error(tiny):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "ffn_inspect", tiny("llama"), "--json"]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (result.returncode, result.stderr) == (0, b"")


def test_shell_completion():
    result = process(_FFN_INSPECT_COMPLETE="complete_bash", COMP_WORDS="ffn-inspect ve", COMP_CWORD="1")
    assert result.stdout.split() == ["verify"]


def test_every_public_name_resolves():
    assert all(callable(getattr(ffn_inspect, name)) for name in ffn_inspect.__all__)


@pytest.mark.parametrize(("word", "meant"), [("chek", "check"), ("param", "params"), ("Verify", "verify")])
def test_a_misspelt_command_is_not_taken_for_a_model(cli, tmp_path, monkeypatch, word, meant):
    monkeypatch.chdir(tmp_path)
    outcome = cli(word, "./model")
    assert (outcome.code, outcome.out) == (2, "")
    assert f"did you mean `{meant}`" in outcome.err
    (tmp_path / word).mkdir()
    assert "did you mean" not in cli(word).err
