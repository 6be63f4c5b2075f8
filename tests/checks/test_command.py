import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from junitparser import Error, Failure, JUnitXml, Skipped

from ffn_inspect.checks import RULES
from ffn_inspect.views.check_rules import rule_reference
from fixtures.small_models import llama, normal

ROOT = Path(__file__).parents[2]
HOSTILE = "\x1b[31m\n::error::<a href='x'>&%0A\x00\ud800[link](x)"


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama().save("sound")
    llama(swiglu_limit=10).save("doubtful")
    llama(intermediate_size=48).save("broken")
    llama().drop("model").save("bare")
    stray = {f"model.layers.0.mlp.x_proj{HOSTILE}".replace("\ud800", ""): normal(3, 3)}
    llama(hidden_act=HOSTILE).add(stray).save("hostile")
    return tmp_path


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("sound --strict", 0),
        ("doubtful", 0),
        ("doubtful --strict", 1),
        ("sound broken", 1),
        ("broken --ignore FFN201", 0),
        ("broken --ignore width-mismatch,ffn1", 0),
        ("broken --select FFN1", 0),
        ("broken --select FFN201 --ignore FFN2", 1),
        ("bare", 2),
        ("bare --expect-form geglu", 1),
        ("broken ./nowhere", 2),
        ("sound --select FFN5", 2),
        ("sound --select FFN9", 2),
        ("sound --layers 0", 2),
        ("sound --tp 0", 2),
        ("sound --expect-form swishglu", 2),
    ],
)
def test_exit_codes(models, cli, line, code):
    assert cli("check", *line.split()).code == code


def test_text(models, cli):
    assert cli("check", "broken", "--select", "FFN201,FFN202,FFN501").out == (
        "broken  llama\n"
        "  error FFN201 width-mismatch\n"
        "    the width is 64 in model.layers.{0-1}.mlp, but the config gives\n"
        "    intermediate_size = 48\n"
        "    help: correct the config, or convert the weights again\n"
        "  ✗ failed  1 error, 1 rule passed, 1 skipped\n"
        "  checked      the FFNs' config keys and shapes\n"
        f"  not checked  shapes outside the FFNs; the values of 9 tensors; {len(RULES) - 9} rules not\n"
        "               selected\n"
        "  skipped      FFN501: the values were not read; add --weights\n"
    )


def test_settings_come_from_the_nearest_pyproject(models, cli, monkeypatch):
    cli("check", "sound", "--write-expect", "pins.toml")
    Path("pyproject.toml").write_text('[tool.ffn-inspect]\nstrict = true\nignore = ["FFN201"]\nexpect = "pins.toml"')
    monkeypatch.chdir("sound")
    Path("pyproject.toml").write_text("[project]")
    assert cli("check", "../doubtful").code == 1
    assert cli("check", "../doubtful", "--no-strict").code == cli("check", "../doubtful", "--isolated").code == 0
    assert {"FFN201", "FFN602"} & set(cli("check", "../broken", "--json").json["passed"]) == {"FFN602"}
    assert cli("check", "../broken", "--select", "FFN201", "--ignore", "drift").code == 1
    Path("pyproject.toml").write_text("[tool.ffn-inspect]\nstrikt = true")
    outcome = cli("check", ".")
    assert (outcome.code, "strikt" in outcome.err) == (2, True)


def test_json_accounts_for_every_rule(models, cli):
    report = cli("check", "broken", "--json").json
    (finding,) = report["findings"]
    assert (report["schema_version"], report["status"]) == (1, "failed")
    assert (finding["code"], finding["severity"], finding["expected"], finding["found"]) == ("FFN201", "error", 48, 64)
    codes = [finding["code"], *report["passed"], *(skip["code"] for skip in report["skipped"])]
    assert sorted(codes) == [code for code in sorted(RULES) if not code.startswith(("FFN25", "FFN6"))]


def test_junit(models, cli):
    outcome = cli("check", "sound", "broken", "hostile", "./nowhere", "--format", "junit")
    sound, broken, hostile, nowhere = JUnitXml.fromstring(outcome.out.encode())
    for suite in (sound, broken, hostile, nowhere):
        kinds = [type(result) for case in suite for result in case.result]
        assert (suite.failures, suite.errors, suite.skipped) == tuple(map(kinds.count, (Failure, Error, Skipped)))
    assert (sound.failures, broken.failures, hostile.failures, nowhere.errors) == (0, 1, 2, 1)


def test_sarif(models, cli):
    report = cli("check", "broken", "doubtful", "bare", "--format", "sarif").json
    (run,) = report["runs"]
    assert report["version"] == "2.1.0"
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == sorted(RULES)
    assert [(result["ruleId"], result["level"]) for result in run["results"]] == [
        ("FFN201", "error"),
        ("FFN307", "warning"),
    ]
    assert run["results"][0]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "broken/config.json"
    assert run["invocations"][0]["executionSuccessful"] is False


def test_github_annotations(models, cli):
    Path("broken").rename("a,b")
    lines = cli("check", "a,b", "hostile", "bare", "--format", "github").out.splitlines()
    assert lines[0].startswith("::error title=FFN201 width-mismatch,file=a%2Cb/config.json::a,b: the width is 64")
    assert [line.split()[0] for line in lines].count("::notice") == 2
    for line in lines:
        assert re.fullmatch(r"::(error|warning|notice) title=[^:,]+(,file=[^:,]+)?::([^%]|%25|%0A)+", line)


def test_a_pass_is_one_line_on_github(models, cli):
    (line,) = cli("check", "sound/model.safetensors", "--format", "github").out.splitlines()
    assert line.startswith("::notice title=passed::")
    assert re.search(r"skipped \d+ rules", line) and "used the config.json beside it" in line


@pytest.mark.parametrize("jobs", [("0-15", "16-"), ("1/4", "2/4", "3/4", "4/4"), ("1/1",)])
def test_the_jobs_of_a_matrix_read_a_shallow_model_once(models, cli, jobs):
    reports = [cli("check", "sound", "--weights", "--layers", layers, "--json").json for layers in jobs]
    assert {report["status"] for report in reports} == {"passed"}
    whole = cli("check", "sound", "--weights", "--json").json
    assert sum(report["bytes_read"] for report in reports) == whole["bytes_read"]


def test_a_job_without_layers_says_that_it_read_nothing(models, cli):
    report = cli("check", "sound", "--weights", "--layers", "4/4", "--select", "FFN501", "--json").json
    assert (report["status"], report["bytes_read"]) == ("passed", 0)
    assert report["skipped"][0]["reason"].startswith("no values were read")


@pytest.mark.parametrize("layers", ["7", "7-9", "0/4", "5/4", "1/0", "3-2", ""])
def test_layers_that_cannot_be_meant_are_refused(models, cli, layers):
    assert cli("check", "sound", "--weights", "--layers", layers).code == 2


@pytest.mark.parametrize("format", ["text", "json", "junit", "sarif", "github"])
def test_names_stay_text(models, cli, format):
    outcome = cli("check", "hostile", "--format", format)
    assert outcome.code == 1
    assert not re.search("[\x00\x1b\ud800]|^\\s*::error::", outcome.out, re.MULTILINE)


def test_it_needs_neither_torch_nor_numpy_for_headers(models):
    script = "import sys, ffn_inspect as f; f.check_model('sound'); assert 'numpy' not in sys.modules"
    script += "; f.check_model('sound', weights=True); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_rule_reference_is_current(cli):
    assert (ROOT / "docs/rules.md").read_text(encoding="utf-8") == rule_reference()
    assert all(code in cli("check", "--list-rules").out for code in ("FFN101", "FFN603"))


def test_the_pre_commit_hook(models, cli, monkeypatch):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert all(re.search(hook["files"], name) for name in ("a/config.json", "model.safetensors.index.json"))
    monkeypatch.chdir("broken")
    assert cli(*hook["entry"].split()[1:], *hook["args"]).code == 1


@pytest.mark.parametrize("format", ["text", "json", "junit", "sarif", "github"])
@pytest.mark.parametrize("model", ["sound", "broken"])
def test_every_format_has_the_scope(models, cli, format, model):
    def said(*options):
        return " ".join(cli("check", model, "--format", format, *options).out.split())

    assert "the files; the FFNs' config keys and shapes" in said()
    assert "outside the FFNs; the values of 9 tensors" in said()
    assert "values of 6 FFN tensors; NaN and infinity in 3 other tensors" in said("--weights")
    assert "outside the FFNs; the values of 5 tensors" in said("--weights", "--layers", "1")
    assert "outside the FFNs; the values of 3 tensors" in said("--weights", "--select", "FFN503")
