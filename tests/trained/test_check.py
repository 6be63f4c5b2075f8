"""`check --weights` on weights with the structure of trained ones, sound and with each converter's mistake."""

import json
from functools import partial

import numpy as np
import pytest

from ffn_inspect import check_model
from fixtures import trained
from fixtures.checkpoints import write_checkpoint
from fixtures.hub_fixture import hub as hub
from fixtures.trained import dense_layers, routed_layers, write_dense, write_routed

MISTAKES = {
    "swapped": (trained.swapped, "swapped-gate", "gate and up are exchanged"),
    "2 shards": (partial(trained.joined, shards=2), "mixed-gate", "joined from 2 tensor-parallel shards"),
    "4 shards": (partial(trained.joined, shards=4), "mixed-gate", "joined from 4 tensor-parallel shards"),
    "interleaved": (trained.interleaved, "mixed-gate", "are interleaved"),
    "split in 4": (partial(trained.split, shards=4), "mixed-gate", "split as 4 tensor-parallel shards"),
    "split by rows": (partial(trained.split, shards=trained.WIDTH), "mixed-gate", "split as interleaved rows"),
    "transposed": (trained.transposed, "unmatched-channels", "down is transposed"),
    "reshaped": (trained.reshaped, "unmatched-channels", "down is transposed, by way of a reshape"),
    "nibbles": (trained.nibbles_exchanged, "unmatched-channels", "the two codes of each byte are exchanged"),
    "copied": (lambda ffn: ffn | {"up": ffn["gate"]}, "unmatched-channels", "is a copy of the other"),
    "shifted": (trained.shifted, "unmatched-channels", "the channels of down are off by one"),
}
LAYERS, ROUTED = dense_layers(), routed_layers()


def check(folder, **options):
    return check_model(folder, weights=True, select="FFN52", **options)


def in_one(mistake, ffns, at=2):
    return [mistake(ffn) if number == at else ffn for number, ffn in enumerate(ffns)]


def only_finding(folder, name, cause, severity="error"):
    (finding,) = check(folder).findings
    assert (finding.name, finding.severity) == (name, severity)
    assert cause in finding.found
    return finding


def skips(result):
    return " ".join(skip.reason for skip in result.skipped)


@pytest.mark.parametrize("other_form", [False, True])
def test_sound_weights_pass_every_rule(tmp_path, other_form):
    dense = write_dense(tmp_path / "dense", LAYERS, fused=other_form)
    for folder in (dense, write_routed(tmp_path / "routed", ROUTED, stacked=other_form)):
        result = check(folder)
        assert (result.findings, result.skipped, result.notes, len(result.passed)) == ((), (), (), 7)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_one_layer_or_in_all_is_named(tmp_path, mistake, fused):
    make, name, cause = MISTAKES[mistake]
    one = only_finding(write_dense(tmp_path / "one", in_one(make, LAYERS), fused=fused), name, cause)
    every = only_finding(write_dense(tmp_path / "all", list(map(make, LAYERS)), fused=fused), name, cause)
    assert one.message.startswith("model.layers.2.mlp: ")
    assert every.message.startswith("model.layers.{0-3}.mlp: ")


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("mistake", [*MISTAKES, "never loaded"])
def test_a_mistake_in_one_expert_is_named(tmp_path, mistake, stacked):
    make, name, cause = MISTAKES.get(mistake, (trained.untrained, "unmatched-channels", "never loaded"))
    layers = [ROUTED[0], (ROUTED[1][0], in_one(make, ROUTED[1][1], at=7))]
    finding = only_finding(write_routed(tmp_path, layers, stacked=stacked), name, cause)
    assert finding.experts == (7,)
    assert all(".1." in tensor for tensor in finding.tensors)


def test_a_down_from_another_layer_is_traced(tmp_path):
    one = in_one(lambda ffn: ffn | {"down": LAYERS[0]["down"]}, LAYERS)
    every = [ffn | {"down": LAYERS[number - 1]["down"]} for number, ffn in enumerate(LAYERS)]
    cause = "down belongs to another layer"
    assert "in layer 0" in only_finding(write_dense(tmp_path / "one", one), "unmatched-channels", cause).message
    assert len(only_finding(write_dense(tmp_path / "all", every), "unmatched-channels", cause).tensors) == 4


def test_a_layer_that_was_never_loaded_fails_even_if_it_alone_is_asked_for(tmp_path):
    write_dense(tmp_path, in_one(trained.untrained, LAYERS))
    assert "never loaded" in check(tmp_path, layers="2").findings[0].message
    assert check(tmp_path, layers="0-1").findings == ()


def test_without_a_cause_or_a_sound_layer_a_loose_down_is_only_a_warning(tmp_path):
    cause = "down was not trained with gate and up"
    only_finding(write_dense(tmp_path / "one", in_one(trained.shuffled, LAYERS)), "unmatched-channels", cause)
    every = write_dense(tmp_path / "all", list(map(trained.shuffled, LAYERS)))
    only_finding(every, "unmatched-channels", cause, severity="warning")


@pytest.mark.parametrize("at", [0, 3])
def test_at_an_end_of_the_stack_only_an_ffn_without_any_signal_is_convicted_by_its_peers(tmp_path, at):
    loose = write_dense(tmp_path / "loose", in_one(trained.shuffled, LAYERS, at))
    only_finding(loose, "unmatched-channels", "or training has not tied them", severity="warning")
    fresh = write_dense(tmp_path / "fresh", in_one(trained.untrained, LAYERS, at))
    only_finding(fresh, "unmatched-channels", "never loaded")


def test_a_faint_tie_among_strong_ones_is_not_taken_for_none(tmp_path):
    noise, faint = trained.untrained(LAYERS[2])["down"], 0
    for share in np.linspace(0.05, 0.4, 15, dtype=np.float32):
        layers = [*LAYERS[:2], LAYERS[2] | {"down": share * LAYERS[2]["down"] + noise}, LAYERS[3]]
        result = check(write_dense(tmp_path / str(share), layers))
        if 2.5 <= result.scores[2].tie < 4:
            faint += 1
            assert result.findings == ()
            assert "too weak to tell" in skips(result)
    assert faint


def test_channels_that_were_added_after_training_are_no_error(tmp_path):
    def widened(ffn, size=1):
        added = trained.untrained(ffn)
        return {role: np.concatenate([m, size * added[role]], axis=int(role == "down")) for role, m in ffn.items()}

    cause = "only the first channels were trained together"
    for size in (0, 1):
        result = check(write_dense(tmp_path / str(size), [widened(ffn, size) for ffn in LAYERS]))
        assert (result.findings, result.notes) == ((), ())
        assert cause in skips(result)
    rng = np.random.default_rng(1)
    layers = [trained.trained_ffn(rng, width=2 * trained.WIDTH) for _ in range(3)]
    one = write_dense(tmp_path / "one", [layers[0], widened(LAYERS[0]), *layers[1:]])
    only_finding(one, "unmatched-channels", cause, severity="warning")


def test_an_untrained_model_gets_a_note(tmp_path):
    result = check(write_dense(tmp_path, list(map(trained.untrained, LAYERS))), strict=True)
    assert (result.status, result.findings) == ("passed", ())
    assert "no FFN shows the marks of training" in result.notes[0]
    assert "FFN521" not in result.passed


def test_faint_neighbours_do_not_convict_a_layer(tmp_path):
    def faded(ffn):
        return {role: matrix + 2 * trained.untrained(ffn)[role] for role, matrix in ffn.items()}

    result = check(write_dense(tmp_path, in_one(trained.untrained, list(map(faded, LAYERS)))))
    assert result.findings == ()
    assert "too weak to tell" in skips(result)


def test_an_expert_that_has_decayed_is_no_fault(tmp_path):
    def decayed(ffn):
        return {role: matrix * np.float32(1e-26) for role, matrix in trained.untrained(ffn).items()}

    result = check(write_routed(tmp_path, [(router, in_one(decayed, experts)) for router, experts in ROUTED]))
    assert result.findings == ()
    assert "(expert 2): the weights are dead" in skips(result)


def test_changes_that_keep_the_function_raise_nothing(tmp_path):
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.standard_normal((trained.HIDDEN, trained.HIDDEN)))[0].astype(np.float32)
    scale = rng.lognormal(size=(trained.WIDTH, 1)).astype(np.float32)
    padding = (0, trained.WIDTH // 2), (0, 0)
    changes = [
        lambda ffn: {"gate": ffn["gate"] @ turn, "up": ffn["up"] @ turn, "down": turn.T @ ffn["down"]},
        lambda ffn: ffn | {"up": ffn["up"] * scale, "down": ffn["down"] / scale.T},
        lambda ffn: {role: np.pad(m, padding[::-1] if role == "down" else padding) for role, m in ffn.items()},
        lambda ffn: {role: np.tile(m, (1, 8) if role == "down" else (8, 1)) for role, m in ffn.items()},
    ]
    for number, change in enumerate(changes):
        assert check(write_dense(tmp_path / str(number), list(map(change, LAYERS)))).findings == ()


def gpt_oss(folder, arrange):
    tensors = {}
    for number, (router, experts) in enumerate(ROUTED):
        path = f"model.layers.{number}.mlp"
        tensors[f"{path}.router.weight"] = router
        tensors[f"{path}.experts.gate_up_proj"] = np.stack([arrange(ffn["gate"].T, ffn["up"].T) for ffn in experts])
        tensors[f"{path}.experts.down_proj"] = np.stack([ffn["down"].T for ffn in experts])
    sizes = {"hidden_size": trained.HIDDEN, "intermediate_size": trained.WIDTH, "num_local_experts": 12}
    return write_checkpoint(folder, {"model_type": "gpt_oss", "num_hidden_layers": 2} | sizes, tensors)


def test_a_form_that_breaks_the_symmetry_is_said_and_its_rows_are_still_judged(tmp_path):
    sound = check(gpt_oss(tmp_path / "sound", lambda gate, up: np.stack([gate, up], axis=2).reshape(len(up), -1)))
    assert sound.findings == ()
    assert [(skip.name, "adds a constant to up" in skip.reason) for skip in sound.skipped] == [("swapped-gate", True)]
    halves = gpt_oss(tmp_path / "halves", lambda gate, up: np.concatenate([gate, up], axis=1))
    only_finding(halves, "mixed-gate", "lie in two halves")


@pytest.mark.parametrize(
    ("order", "cause", "experts"),
    [
        (sorted(range(12), key=str), "experts are in string order", tuple(range(2, 12))),
        ([11, *range(11)], "numbered one too high", tuple(range(12))),
        ([0, 1, 2, 9, 4, 5, 6, 7, 8, 3, 10, 11], "each other's places", (3, 9)),
    ],
)
def test_experts_out_of_order_are_named(tmp_path, order, cause, experts):
    layers = [ROUTED[0], (ROUTED[1][0], [ROUTED[1][1][number] for number in order])]
    assert only_finding(write_routed(tmp_path, layers, stacked=True), "misrouted-experts", cause).experts == experts


def test_an_exchange_of_experts_that_is_too_faint_to_prove_does_not_pass(tmp_path):
    router, experts = ROUTED[0]
    faint = router.copy()
    faint[[3, 9]] = router[[9, 3]] + 1.6 * np.random.default_rng(1).standard_normal((2, trained.HIDDEN))
    result = check(write_routed(tmp_path, [(faint, experts)]))
    assert result.findings == ()
    assert "two experts seem to have taken" in skips(result)


def test_the_weights_settle_an_order_that_nothing_else_does(tmp_path):
    for make, gate in ((trained.swapped, "the second half"), (trained.interleaved, "every even row")):
        result = check(write_dense(tmp_path / gate, list(map(make, LAYERS)), fused=True, model_type="novel"))
        assert result.findings == ()
        assert f"the weights show that {gate} of gate_up_proj is the gate" in result.notes[0]
    odd_one = write_dense(tmp_path / "odd", in_one(trained.swapped, LAYERS), fused=True, model_type="novel")
    assert only_finding(odd_one, "swapped-gate", "exchanged").message.startswith("model.layers.2.")


def test_reports_carry_the_scores(tmp_path, cli):
    write_dense(tmp_path, in_one(trained.swapped, LAYERS))
    run = partial(cli, "check", tmp_path, "--weights", "--select", "FFN52", "--format")
    scores = json.loads(run("json").out)["scores"]
    assert [each["up_lean"] > each["gate_lean"] for each in scores] == [False, False, True, False]
    assert [each["has_fault"] for each in scores] == [False, False, True, False]
    page = run("html")
    assert page.code == 1
    assert "lean of the rows" in page.out
    assert page.out.count("fill: var(--red)") == 2  # the one layer, in both plots


def test_the_samples_cost_three_requests_an_ffn_on_the_hub(tmp_path, hub):
    hub.add("org/name", write_dense(tmp_path, LAYERS))
    check_model("org/name")  # the header is in the cache from here on
    counts = []
    for select in ("FFN501", "FFN501,FFN52"):
        hub.requests.clear()
        check_model("org/name", weights=True, select=select)
        counts.append(len(hub.requests))
    assert counts[1] - counts[0] <= 3 * len(LAYERS)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
def test_real_models_pass(name):
    result = check(name, layers="0-3")
    assert result.findings == ()
    assert all("--layers" in skip.reason for skip in result.skipped)
