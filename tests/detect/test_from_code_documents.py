"""Code that takes a config from another JSON file of the model's folder."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import BertConfig, BertModel

from ffn_inspect import check_model, inspect_model
from ffn_inspect.detect.from_code.documents import LARGEST_DOCUMENT, MOST_DOCUMENTS
from fixtures.hub_fixture import hub  # noqa: F401
from fixtures.own_source import FOLLOWED, TWO, build, source, write

TOP = "import json, os\nfrom pathlib import Path\nHERE = os.path.dirname(os.path.abspath(__file__))"
FORWARD = "return self.b(self.f(self.a(x)))"


def reading(folder, expression, content='{"act": "mish"}'):
    """A model whose activation is named by what `expression` reads."""
    build(folder, source(TWO, FORWARD))
    write(folder, source(f"{TWO}\nself.f = ACT2FN[{expression}['act']]", FORWARD, TOP))
    (folder / "part").mkdir()
    (folder / "part/config.json").write_text(content)
    return folder


def answers(inspection):
    return {(ffn.basis, ffn.form.activation) for ffn in inspection.layer_ffns}


@pytest.mark.parametrize(
    "expression",
    [
        "json.load(open(os.path.join(HERE, 'part', 'config.json')))",
        "json.loads((Path(__file__).resolve().parent / 'part' / 'config.json').read_text())",
        "json.load(open(f'{c._name_or_path}/part/config.json'))",
        "Settings.from_pretrained(c._name_or_path, subfolder='part').to_dict()",
        "Settings.from_json_file(HERE + '/part/config.json').to_dict()",
    ],
)
def test_a_file_in_the_folder_is_read(tmp_path, expression):
    inspection = inspect_model(reading(tmp_path, expression))
    assert answers(inspection) == {("code", "mish")}
    assert "the code reads part/config.json" in inspection.notes


def test_a_file_on_the_hub_is_fetched_once(tmp_path, hub):  # noqa: F811
    hub.add("org/novel", reading(tmp_path, "Settings.from_pretrained('org/novel', subfolder='part').to_dict()"))
    assert answers(inspect_model("org/novel")) == {("code", "mish")}
    sent = hub.bytes_sent("part/config.json")
    assert answers(inspect_model("org/novel")) == {("code", "mish")}
    assert hub.bytes_sent("part/config.json") == sent > 0


@pytest.mark.parametrize(
    "path", ["'../beside.json'", "HERE + '/part/../../beside.json'", "'{beside}'", "'link.json'", "'up/beside.json'"]
)
def test_a_file_outside_the_folder_is_not_read(tmp_path, path):
    beside = tmp_path / "beside.json"
    beside.write_text('{"act": "mish"}')
    folder = reading(tmp_path / "model", f"json.load(open({path.format(beside=beside)}))")
    (folder / "link.json").symlink_to(beside)
    (folder / "up").symlink_to(tmp_path)
    assert answers(inspect_model(folder)) == {("unknown", None)}


@pytest.mark.parametrize("above", ["os.path.dirname(HERE)", "Path(__file__).parent.parent.parent"])
def test_a_path_above_the_folder_does_not_begin_within_it(tmp_path, above):
    reading(tmp_path, f"json.load(open(os.path.join({above}, 'part/config.json')))")
    assert answers(inspect_model(tmp_path)) == {("unknown", None)}


def test_a_linked_config_opens_no_folders_beside_it(tmp_path):
    folder = reading(tmp_path / "model", "json.load(open('part/config.json'))")
    for name in ("config.json", "part"):
        (folder / name).symlink_to((folder / name).rename(tmp_path / name))
    assert answers(inspect_model(folder)) == {("unknown", None)}


def test_keys_from_a_file_that_is_not_read_may_replace_any(tmp_path):
    reading(tmp_path, "(c.__dict__.update(json.load(open('absent.json'))), {'act': c.act})[1]")
    assert answers(inspect_model(tmp_path)) == {("unknown", None)}


def test_source_that_is_linked_into_a_folder_is_read(tmp_path):
    build(tmp_path / "model", source(*FOLLOWED["glu"]))
    (tmp_path / "model/modeling.py").rename(tmp_path / "beside.py")
    (tmp_path / "model/modeling.py").symlink_to(tmp_path / "beside.py")
    assert {ffn.basis for ffn in inspect_model(tmp_path / "model").layer_ffns} == {"code"}


def test_a_folder_of_links_as_in_the_hubs_cache_is_read(tmp_path):
    folder, blobs = reading(tmp_path / "model", "json.load(open('part/config.json'))"), tmp_path / "blobs"
    blobs.mkdir()
    for number, file in enumerate([file for file in folder.rglob("*") if file.is_file()]):
        file.symlink_to(file.rename(blobs / str(number)))
    assert answers(inspect_model(folder)) == {("code", "mish")}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"act": "mish"', "is not valid JSON"),
        ('{"act": "mish"}' + " " * LARGEST_DOCUMENT, "the limit"),
        ('{"act": "mish", "more": ' + "[" * 5000 + "]" * 5000 + "}", "is nested more than"),
    ],
    ids=["broken", "large", "deep"],
)
def test_a_bad_file_gets_a_note(tmp_path, content, reason):
    inspection = inspect_model(reading(tmp_path, "json.load(open('part/config.json'))", content))
    assert answers(inspection) == {("unknown", None)}
    assert [note for note in inspection.notes if "part/config.json" in note and reason in note]


def test_only_so_many_files_are_read(tmp_path):
    reading(tmp_path, f"[json.load(open(f'{{n}}.json')) for n in range({MOST_DOCUMENTS + 1})][-1]")
    for number in range(MOST_DOCUMENTS + 1):
        (tmp_path / f"{number}.json").write_text('{"act": "mish"}')
    inspection = inspect_model(tmp_path)
    assert answers(inspection) == {("unknown", None)}
    assert f"more than {MOST_DOCUMENTS} JSON files" in inspection.notes[-1]


def test_reading_a_file_again_and_again_counts_as_work(tmp_path):
    content = json.dumps({"act": "mish", "more": [0] * 50_000})
    reading(tmp_path, "[json.load(open('part/config.json')) for n in range(1000)][0]", content)
    assert inspect_model(tmp_path).notes[0].startswith("the model's own code was not read: ")


@pytest.mark.parametrize("is_stored", [True, False], ids=["stored", "with weights of its own"])
@pytest.mark.parametrize("loader", ["BertModel", "AutoModel"])
def test_a_tower_of_transformers_in_a_subfolder(tmp_path, loader, is_stored):
    text = source(*FOLLOWED["glu"], f"{TOP}\nfrom transformers import {loader}")
    tensors = build(tmp_path, source(*FOLLOWED["glu"])).state_dict()
    write(tmp_path, f"{text}        self.text = {loader}.from_pretrained(os.path.join(HERE, 'text'))")
    config = BertConfig(hidden_size=12, intermediate_size=20, num_hidden_layers=2, vocab_size=9, hidden_act="relu")
    config.save_pretrained(tmp_path / "text")
    if is_stored:
        tensors |= {f"text.{name}": torch.clone(tensor) for name, tensor in BertModel(config).state_dict().items()}
        save_file(tensors, tmp_path / "model.safetensors")
    found = [(ffn.basis, ffn.form.spec) for ffn in inspect_model(tmp_path).layer_ffns if ffn.path.startswith("text.")]
    assert found == [("code", "plain:relu")] * 2 * is_stored
    assert not check_model(tmp_path).findings
