"""Where source comes from: packages, the Hub and other repositories. None of it is run, however broken."""

import pytest

from ffn_inspect import inspect_model
from fixtures.hub_fixture import hub  # noqa: F401
from fixtures.own_source import AUTO_MAP, FOLLOWED, HEAD, TWO, build, source, write


def test_a_model_that_a_package_of_the_repository_registers(tmp_path):
    outer = """
from transformers import AutoModel, PreTrainedModel
from parts.tower import Model as Unused
from parts.settings import Settings

class Model(PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.tower = AutoModel.from_config(config)
"""
    write(tmp_path, outer, model_type="llama")
    tower = source(TWO, "return self.b(F.mish(self.a(x)))")
    registering = (
        "from transformers import AutoModel\nfrom .settings import Settings\nAutoModel.register(Settings, Model)"
    )
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/settings.py").write_text(HEAD)
    (tmp_path / "parts/tower.py").write_text(tower + registering)
    assert {(ffn.form.spec, ffn.basis) for ffn in inspect_model(tmp_path).layer_ffns} == {("plain:mish", "code")}


def test_a_part_whose_config_is_looked_up_by_a_registered_type(tmp_path):
    outer = """
from transformers import AutoConfig, AutoModel
from transformers.models.auto import CONFIG_MAPPING
AutoConfig.register("part", Settings)
AutoModel.register(Settings, Model)

class Whole(PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.tower = AutoModel.from_config(CONFIG_MAPPING["part"](depth=2))
"""
    text = source(TWO, "return self.b(F.mish(self.a(x)))") + outer
    write(tmp_path, text, auto_map=AUTO_MAP | {"AutoModel": "modeling.Whole"})
    assert [(ffn.form.spec, ffn.basis) for ffn in inspect_model(tmp_path).layer_ffns] == [("plain:mish", "code")] * 2


HOSTILE = {
    "parentheses": "x = " + "(" * 5000 + ")" * 5000,
    "long sum": "x = " + "1+" * 50_000 + "1",
    "long attribute": "x = torch" + ".a" * 900,
    "huge literal": "x = " + "9" * 100_000,
    "huge file": "#" * 2_000_000,
    "power": "x = 10**10**10",
    "shift": "x = 1 << 10**12",
    "repetition": "x = 'a' * 10**12",
    "squaring": "x = 3\nwhile True:\n    x *= x",
    "doubling": "x = [0]\nwhile True:\n    x += x",
    "shared tuples": "x = y = ()\nfor _ in range(200):\n    x, y = (x, x), (y, y)\nx == y",
    "endless loop": "while True:\n    pass",
    "recursion": "def f():\n    f()\nf()",
    "syntax": "def f(:",
    "null": "\0",
    "not UTF-8": "x = '\udcff'",
}


@pytest.mark.parametrize("case", HOSTILE)
def test_broken_or_hostile_source_gets_a_note(tmp_path, monkeypatch, case):
    monkeypatch.setattr("ffn_inspect.detect.from_code.interpreter.machine.MOST_STEPS", 50_000)
    text = source(*FOLLOWED["glu"])
    build(tmp_path, text)
    write(tmp_path, f"{text}\n{HOSTILE[case]}\n".encode(errors="surrogateescape"))
    inspection = inspect_model(tmp_path)
    assert [note for note in inspection.notes if note.startswith("the model's own code was not read: ")]
    assert {ffn.basis for ffn in inspection.layer_ffns} == {"unknown"}


def test_no_code_is_run(tmp_path):
    mark = tmp_path / "mark"
    ways = ["open({!r}, 'w')", "__import__('pathlib').Path({!r}).touch()", "import os; os.mkdir({!r})"]
    lines = [way.format(str(mark)) for way in ways]
    write(tmp_path, source(*FOLLOWED["glu"], "\n".join([*lines, f"exec({lines[0]!r})", f"eval({lines[0]!r})"])))
    assert inspect_model(tmp_path).ffns[0].basis == "code"
    assert not mark.exists()


def test_files_come_from_the_commit_once(tmp_path, hub):  # noqa: F811
    build(tmp_path, source(*FOLLOWED["glu"]))
    (tmp_path / "modeling.py").rename(tmp_path / "layers.py")
    (tmp_path / "modeling.py").write_text("from .layers import Model, Settings")
    hub.add("org/novel", tmp_path)
    assert inspect_model("org/novel").ffns[0].basis == "code"
    sent = hub.bytes_sent("layers.py")
    assert inspect_model("org/novel").ffns[0].basis == "code"
    assert hub.bytes_sent("layers.py") == sent > 0


def test_code_in_another_repository_is_said_to_be(tmp_path, hub):  # noqa: F811
    text = source(*FOLLOWED["glu"])
    write(tmp_path / "code", text)
    build(tmp_path / "weights", text, auto_map={key: f"org/code--{name}" for key, name in AUTO_MAP.items()})
    assert inspect_model(tmp_path / "weights").ffns[0].basis == "inferred"
    (tmp_path / "weights" / "modeling.py").unlink()
    assert "the model's own code was not read: it is in org/code" in inspect_model(tmp_path / "weights").notes
    hub.add("org/code", tmp_path / "code")
    hub.add("org/weights", tmp_path / "weights")
    inspection = inspect_model("org/weights")
    assert inspection.ffns[0].basis == "code"
    assert any(note.startswith("the code is that of org/code at ") for note in inspection.notes)
