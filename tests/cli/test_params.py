import csv

from markdown_it import MarkdownIt

from fixtures.checkpoints import write_checkpoint
from fixtures.small_models import moe
from fixtures.tiny import build, tiny_config

HOSTILE = '=cmd|"x",<script>*a* _b_ `c` [d](http://e) \\|\n# f'


def own_count(model_type):
    return build(tiny_config(model_type), device="meta").num_parameters()


def test_the_table_shows_the_arithmetic(cli, tiny):
    code, out, _ = cli("params", tiny("mixtral"), "--by-layer")
    assert code == 0
    assert all(fact in out for fact in (f"{own_count('mixtral'):,}", "idle experts", "█", "8d²", "By layer"))
    assert max(map(len, out.splitlines())) <= 80


def test_json_extends_that_of_show(cli, tiny):
    brief = cli("show", tiny("mixtral"), "--json").json["params"]
    full = cli("params", tiny("mixtral"), "--json", "--by-layer").json["params"]
    assert brief.items() <= full.items()
    assert sum(full["parts"].values()) == sum(step["count"] for step in full["reconciliation"]) == own_count("mixtral")
    assert full["total"] + sum(step["count"] for step in full["active_steps"]) == full["active"]
    assert [layer["layer"] for layer in full["layers"]] == [0, 1]


def test_csv_has_a_row_a_model_or_a_layer(cli, tiny):
    models = tiny("llama"), tiny("mixtral")
    rows = csv.DictReader(cli("params", *models, "--format", "csv").out.splitlines())
    assert [int(row["total"]) for row in rows] == [own_count("llama"), own_count("mixtral")]
    rows = csv.DictReader(cli("params", *models, "--format", "csv", "--by-layer").out.splitlines())
    assert [row["layer"] for row in rows] == ["0", "1", "0", "1"]


def test_several_models_stand_side_by_side(cli, tiny):
    models = tiny("llama"), tiny("mixtral")
    assert ["type", "llama", "mixtral"] in map(str.split, cli("params", *models).out.splitlines())
    assert "| type | llama | mixtral |" in cli("params", *models, "--format", "markdown").out


def test_a_config_alone_is_labelled_in_every_view(cli, tmp_path):
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    write_checkpoint(tmp_path, config, {})
    assert all("config alone" in cli("params", tmp_path, "--format", view).out for view in ("text", "markdown"))
    (row,) = csv.DictReader(cli("params", tmp_path, "--format", "csv").out.splitlines())
    assert (row["total"], row["ffn"], row["basis"]) == ("", str(2 * 3 * 64 * 128), "config")


def test_names_stay_text_in_csv_and_markdown(cli, tmp_path):
    write_checkpoint(tmp_path, {"model_type": HOSTILE}, {f"{HOSTILE}.0.weight": ("F32", (2,))})
    spelled = HOSTILE.replace("\n", "\\n")
    for options, column in (((), "model_type"), (("--by-layer",), "stack")):
        (row,) = csv.DictReader(cli("params", tmp_path, "--format", "csv", *options).out.splitlines())
        assert row[column] == f"'{spelled}"
    markdown = cli("params", tmp_path, tmp_path, "--format", "markdown").out
    tokens = [part for token in MarkdownIt().enable("table").parse(markdown) for part in token.children or ()]
    assert [token.content for token in tokens].count(spelled) == 2


def test_markdown_is_one_table_for_a_model_card(cli, tmp_path):
    model = moe()
    markdown = cli("params", model.save(tmp_path), "--format", "markdown").out
    tokens = MarkdownIt().enable("table").parse(markdown)
    cells = [token.content for token in tokens if token.type == "inline"]
    table = dict(zip(cells[::2], cells[1::2], strict=True))
    assert [token.type for token in tokens].count("table_open") == 1
    assert table["hidden size"] == str(model.config["hidden_size"])
    assert table["intermediate size of an expert"] == str(model.config["moe_intermediate_size"])
    assert table["experts per token"] == "{num_experts_per_tok} of {num_experts}".format(**model.config)
    assert table["FFN"] == "SwiGLU"
    assert "8d²" not in markdown and "width/d" not in markdown


def test_the_card_gives_the_hidden_size_in_front_of_a_latent_projection(cli, tmp_path):
    hidden, latent = 32, 8
    shapes = {"gate": (4, hidden), "fc1_latent_proj": (latent, hidden), "fc2_latent_proj": (hidden, latent)}
    for expert in range(4):
        shapes |= {f"experts.{expert}.up_proj": (16, latent), f"experts.{expert}.down_proj": (latent, 16)}
    tensors = {f"backbone.layers.0.mixer.{name}.weight": ("F32", shape) for name, shape in shapes.items()}
    write_checkpoint(tmp_path, {"model_type": "nemotron_h", "hidden_size": hidden, "moe_latent_size": latent}, tensors)
    assert f"| hidden size | {hidden} |" in cli("params", tmp_path, "--format", "markdown").out
