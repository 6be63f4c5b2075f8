"""Sound conversions, and the ways in which converters put the right values in the wrong places."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from ffn_inspect import diff_models
from ffn_inspect.sources.folder import Folder
from fixtures.pairs import EXPERTS, LAYERS, dense_name, expert_name, llama, mixtral, reordered, router_name
from fixtures.quantized import quantize_checkpoint

STRING_ORDER = sorted(range(EXPERTS), key=str)


def as_phi3(config, tensors, fuse):
    fused = {}
    for layer in range(LAYERS):
        fused[dense_name(layer, "gate_up")] = fuse(tensors[dense_name(layer, "gate")], tensors[dense_name(layer, "up")])
        fused[dense_name(layer, "down")] = tensors[dense_name(layer, "down")]
    return config | {"model_type": "phi3"}, fused


def halves(*relations):
    return {(layer, part, relation) for layer in range(LAYERS) for part in ("gate", "up") for relation in relations}


def test_fusing_changes_nothing(diff):
    report = diff(llama(), as_phi3(*llama(), lambda gate, up: torch.cat([gate, up])))
    assert (report.code, report.relations) == (0, {"identical"})
    assert "separate fused (gate_first)" in report.text


def test_mistrals_own_names_match(diff, save):
    config, tensors = llama()
    names = {"gate": "w1", "up": "w3", "down": "w2"}
    own = {f"layers.{n}.feed_forward.{w}.weight": tensors[dense_name(n, r)] for n in (0, 1) for r, w in names.items()}
    assert diff((config, tensors), (config | {"model_type": "mistral"}, own)).relations == {"identical"}


def test_transformers_own_stacking_changes_nothing(diff, tiny, tmp_path):
    source = tiny("mixtral", num_local_experts=12)
    AutoModelForCausalLM.from_pretrained(source).save_pretrained(tmp_path / "stacked", save_original_format=False)
    report = diff(source, tmp_path / "stacked")
    assert (report.code, report.relations) == (0, {"identical"})
    assert "a tensor each stacked" in report.text


def test_mxfp4_stacks_are_close_to_their_source(diff, tiny, tmp_path):
    source = tiny("gpt_oss", hidden_size=64, intermediate_size=32)
    quantize_checkpoint(source, tmp_path / "mxfp4", "mxfp4_gpt_oss")
    report = diff(source, tmp_path / "mxfp4")
    assert (report.code, report.relations) == (0, {"identical", "close"})


@pytest.mark.parametrize(
    ("fuse", "detail"),
    [
        (lambda gate, up: torch.cat([up, gate]), "gate and up swapped"),
        (
            lambda gate, up: torch.stack([gate, up], 1).flatten(0, 1),
            "rows of gate and up are interleaved, but are read as two halves",
        ),
    ],
)
def test_a_wrong_fusion_is_named_even_after_quantization(diff, save, tmp_path, fuse, detail):
    wrong = save(*as_phi3(*llama(), fuse))
    quantize_checkpoint(wrong, tmp_path / "int4", "packed_ct")
    for copy in (wrong, tmp_path / "int4"):
        report = diff(llama(), copy)
        assert (report.code, report.found) == (1, halves("swapped"))
        assert {change["detail"] for change in report.findings} == {detail}


def test_halves_in_place_of_interleaved_columns(diff, load):
    config, tensors = load("gpt_oss")
    wrong = {n: torch.cat([t[..., ::2], t[..., 1::2]], -1) if "gate_up" in n else t for n, t in tensors.items()}
    report = diff((config, tensors), (config, wrong))
    assert {(change["part"], change["detail"]) for change in report.findings} == {
        (part, "gate and up lay in two halves, but were split as interleaved rows")
        for part in ("gate", "up", "gate_bias", "up_bias")
    }


def test_a_rename_between_opposite_fused_orders(diff):
    _, tensors = llama()

    def stored(up_name, down_name, first, second):
        named = {}
        for n in range(LAYERS):
            both = torch.cat([tensors[dense_name(n, first)], tensors[dense_name(n, second)]])
            named |= {
                f"blocks.{n}.{up_name}.weight": both,
                f"blocks.{n}.{down_name}.weight": tensors[dense_name(n, "down")],
            }
        return {}, named

    source = stored("ff.net.0.proj", "ff.net.2", "up", "gate")
    assert diff(source, stored("mlp.fc1", "mlp.fc2", "gate", "up")).relations == {"identical"}
    assert diff(source, stored("mlp.fc1", "mlp.fc2", "up", "gate")).found == halves("swapped")


@pytest.mark.parametrize("model_type", ["gpt_oss", "granitemoe"])
def test_deltas_added_to_the_gate_slots_alone(diff, load, model_type):
    config, tensors = load(model_type)
    merged = {name: tensor.clone() for name, tensor in tensors.items()}
    for name, tensor in merged.items():
        if name.endswith(("gate_up_proj", "input_linear.weight")):
            gate = tensor[..., ::2] if model_type == "gpt_oss" else tensor[:, : tensor.shape[1] // 2]
            gate += 0.01
    report = diff((config, tensors), (config, merged))
    assert {(change["part"], change["relation"]) for change in report["changes"]} >= {
        ("gate", "changed"),
        ("up", "identical"),
    }
    assert {change["part"] for change in report.findings} == {"gate"}


def test_a_square_matrix_imported_transposed(diff, load):
    config, tensors = load("gpt_oss", hidden_size=32, intermediate_size=32)
    wrong = {n: (t.mT if n.endswith("down_proj") else t).bfloat16() for n, t in tensors.items()}
    report = diff((config, tensors), (config, wrong))
    assert {(change["part"], change["relation"]) for change in report.findings} == {("down", "transposed")}
    assert "equals the transpose" in report.text


def test_a_square_fused_matrix_transposed(diff):
    model = llama(hidden=64, width=32)
    assert diff(model, as_phi3(*model, lambda gate, up: torch.cat([gate, up]).T)).found == halves("transposed")


@pytest.mark.parametrize(
    "turn", [lambda m: m.T, lambda m: m.T.reshape(m.shape), lambda m: m.reshape(m.shape[::-1]).T], ids="abc"
)
def test_an_oblong_matrix_transposed(diff, turn):
    config, tensors = llama()
    name = dense_name(1, "down")
    assert diff((config, tensors), (config, tensors | {name: turn(tensors[name])})).found == {(1, "down", "transposed")}


def permutation(report, layer=0):
    [change] = [c for c in report["changes"] if (c["layer"], c["part"], c["relation"]) == (layer, "down", "permuted")]
    return dict(zip(change["experts"], change["permutation"], strict=True)), change["router_followed"]


@pytest.mark.parametrize("layout", [None, "gptq"])
@pytest.mark.parametrize("router", [False, True])
def test_experts_stacked_in_string_order(diff, save, tmp_path, router, layout):
    config, tensors = mixtral()
    copy = save(config, reordered(tensors, STRING_ORDER, router))
    if layout:
        quantize_checkpoint(copy, copy := tmp_path / "quantized", layout)
    report = diff((config, tensors), copy)
    assert permutation(report) == ({n: source for n, source in enumerate(STRING_ORDER) if n != source}, router)
    assert (report.code, {change["relation"] for change in report.findings}) == (
        (0, set()) if router else (1, {"permuted"})
    )
    assert "2←10 3←11 4←2" in report.text
    assert ("router followed" if router else "router did not follow") in report.text
    assert (report["output_errors"][0]["error"] < 0.3) == router


def test_a_permutation_of_nearly_equal_experts(diff):
    config, tensors = mixtral()
    for expert in reversed(range(EXPERTS)):
        for role in ("gate", "up", "down"):
            name = expert_name(0, expert, role)
            tensors[name] = tensors[expert_name(0, 0, role)] + 0.02 * tensors[name]
    assert permutation(diff((config, tensors), (config, reordered(tensors, STRING_ORDER))))[0][2] == 10


def test_an_expert_overwritten_by_another(diff):
    config, tensors = mixtral()
    assert permutation(diff((config, tensors), (config, reordered(tensors, [*range(11), 4])))) == ({11: 4}, False)


def test_pruned_experts_are_traced(diff):
    config, tensors = mixtral()
    kept = [0, 1, 3, 4, 5, 6, 8, 9, 10, 11]
    report = diff((config, tensors), (config | {"num_local_experts": 10}, reordered(tensors, kept, router=True)))
    assert permutation(report) == ({n: source for n, source in enumerate(kept) if n != source}, True)
    assert [change["experts"] for change in report.findings if change["relation"] == "missing"] == [[2, 7]] * 2


def test_a_router_reordered_without_its_experts(diff):
    config, tensors = mixtral()
    report = diff((config, tensors), (config, tensors | {router_name(0): tensors[router_name(0)][STRING_ORDER]}))
    assert report.found == {(0, "router", "permuted")}
    assert "the experts did not follow: 2←10" in report.text


def test_a_selection_bias_left_behind(diff, load):
    config, tensors = load("deepseek_v3")
    bias = next(name for name in tensors if name.endswith("e_score_correction_bias"))
    path, order = bias.partition(".gate.")[0], [1, 0, *range(2, len(tensors[bias]))]
    moved = {f"{path}.gate.weight": tensors[f"{path}.gate.weight"][order]}
    for role in ("gate", "up", "down"):
        one, other = (f"{path}.experts.{n}.{role}_proj.weight" for n in (0, 1))
        moved |= {one: tensors[other], other: tensors[one]}
    layer = int(path.split(".")[2])
    assert permutation(diff((config, tensors), (config, tensors | moved)), layer)[1] is False
    assert permutation(diff((config, tensors), (config, tensors | moved | {bias: tensors[bias][order]})), layer)[1]


def test_finding_a_permutation_reads_each_byte_a_few_times(save, monkeypatch):
    config, tensors = mixtral(experts=40)
    folders = save(config, tensors), save(config, reordered(tensors, list(reversed(range(40)))))
    sizes, read = [], Folder.read_into
    monkeypatch.setattr(
        Folder, "read_into", lambda s, f, at, view, *more: sizes.append(len(view)) or read(s, f, at, view)
    )
    assert "permuted" in {change.relation for change in diff_models(*folders).changes}
    assert sum(sizes) <= 3 * 2 * sum(tensor.nbytes for tensor in tensors.values())


def test_a_sample_still_finds_the_permutation(diff):
    config, tensors = mixtral()
    order = [*range(1, EXPERTS), 0]
    report = diff((config, tensors), (config, reordered(tensors, order)), "--sample", 1.5e-4)
    for layer in range(LAYERS):
        moves, followed = permutation(report, layer)
        assert (len(moves), followed) == (3, False)
        assert all(order[number] == source for number, source in moves.items())


def test_the_summary_tells_a_harmless_reordering(diff):
    config, tensors = mixtral()
    report = diff((config, tensors), (config, reordered(tensors, STRING_ORDER, router=True)))
    assert report["summary"].startswith("0 of 24 experts changed; undone before comparing: the order of experts")
    assert diff((config, tensors), (config, reordered(tensors, STRING_ORDER)))["summary"].startswith(
        "20 of 24 experts changed"
    )


def test_reordered_channels_are_not_unrelated(diff):
    config, tensors = llama()
    report = diff((config, tensors), (config, {n: t.flip(1 if "down" in n else 0) for n, t in tensors.items()}))
    assert (report.code, report.relations) == (0, {"permuted"})
    assert "channels are in another order" in report.text
