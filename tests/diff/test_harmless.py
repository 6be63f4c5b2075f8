"""Changes that keep the function pass, and their broken kin fail by name. transformers says which is which."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from fixtures.quantized import quantize_checkpoint

NORM = "post_attention_layernorm.weight"


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3))


def scales(count):
    return (random(count) / 2).exp()


@pytest.fixture
def judge(diff, save):
    """`diff` has to pass exactly the copies whose logits are the source's."""

    def logits(folder, model_type):
        auto = AutoModelForMaskedLM if model_type == "bert" else AutoModelForCausalLM
        with torch.no_grad():
            return auto.from_pretrained(folder)(torch.arange(3, 19)[None]).logits

    def run(model, changes, **settings):
        config, tensors = model
        folders = save(config, tensors), save(config | settings, tensors | changes)
        expected, found = (logits(folder, config["model_type"]) for folder in folders)
        report = diff(*folders)
        assert report.code == (0 if (found - expected).norm() < 1e-5 * expected.norm() else 1)
        return report

    return run


def named(tensors, *words):
    return {name: tensor for name, tensor in tensors.items() if any(word in name for word in words)}


def smoothed(tensors, norm, readers, offset=0):
    """As SmoothQuant does it. The norm's bias is among the tensors that `norm` names."""
    norms = named(tensors, norm)
    s = scales(len(next(iter(norms.values()))))
    changes = {name: (tensor + offset) / s - offset for name, tensor in norms.items()}
    return changes | {name: tensor * s for name, tensor in named(tensors, *readers).items() if tensor.ndim == 2}


def moved_scales(tensors, up, down, power=1):
    changes = {
        name: (t.T * scales(len(t))).T if t.ndim == 2 else t * scales(len(t)) for name, t in named(tensors, up).items()
    }
    return changes | {name: t / scales(t.shape[1]) ** power for name, t in named(tensors, f"{down}.weight").items()}


def parts(report):
    return {change["part"] for change in report.findings}


def test_a_smoothed_norm_and_each_way_to_lose_half_of_it(judge, load, diff):
    model = config, tensors = load("llama")
    changes = smoothed(tensors, NORM, ("gate_proj", "up_proj"))
    assert judge(model, changes).relations == {"rescaled", "identical"}
    assert diff(model, (config, tensors | changes), "--tolerance", 0).code == 1
    put_back = judge(model, named(changes, "_proj"))
    assert (parts(put_back), "its columns are scaled" in put_back.text) == ({"gate", "up"}, True)
    assert parts(judge(model, named(changes, NORM))) == {"input_norm"}
    assert "it was not rescaled with the norm" in judge(model, named(changes, NORM, "up_proj")).text


@pytest.mark.parametrize(("forgotten", "part"), [("", None), ("mlp.gate.", "router"), ("_expert_gate", "shared_gate")])
def test_all_that_reads_the_norm_has_to_follow(judge, load, forgotten, part):
    model = load("qwen2_moe")
    readers = {"gate_proj", "up_proj", "mlp.gate.", "_expert_gate"} - {forgotten}
    assert parts(judge(model, smoothed(model[1], NORM, readers))) == {part} - {None}


def test_a_norm_that_adds_one(judge, load):
    model = _, tensors = load("gemma")
    assert judge(model, smoothed(tensors, NORM, ("gate_proj", "up_proj"), offset=1)).code == 0
    assert judge(model, smoothed(tensors, NORM, ("gate_proj", "up_proj"))).code == 1
    report = judge(model, {name: tensor + 1 for name, tensor in named(tensors, NORM).items()})
    assert (parts(report), f"{NORM} is offset by +1" in report.text) == ({"input_norm"}, True)


def test_the_bias_of_a_layer_norm(judge, load):
    model = _, tensors = load("gpt_neox")
    changes = smoothed(tensors, "post_attention_layernorm", ("dense_h_to_4h",))
    assert judge(model, changes).code == 0
    assert parts(judge(model, named(changes, "weight"))) == {"input_norm_bias"}
    norm, up = "gpt_neox.layers.0.post_attention_layernorm.bias", "gpt_neox.layers.0.mlp.dense_h_to_4h"
    folded = {norm: tensors[norm] * 0, f"{up}.bias": tensors[f"{up}.bias"] + tensors[f"{up}.weight"] @ tensors[norm]}
    assert judge(model, folded).code == 0


def test_a_norm_with_other_readers(judge, load):
    model = _, tensors = load("phi")
    assert "attention reads it too" in judge(model, smoothed(tensors, "input_layernorm", ("fc1",))).text
    assert judge(model, smoothed(tensors, "input_layernorm", ("fc1", "q_proj", "k_proj", "v_proj"))).code == 0
    model = _, tensors = load("bert")
    assert "residual stream" in judge(model, smoothed(tensors, "attention.output.LayerNorm", ("intermediate",))).text


def test_attention_has_to_follow_in_full(judge, load):
    model = config, tensors = load("falcon")
    sound = smoothed(tensors, "input_layernorm", ("dense_h_to_4h", "query_key_value"))
    assert judge(model, sound).code == 0
    fused = named(tensors, "query_key_value")
    values = config["hidden_size"] // config["num_attention_heads"]
    but_the_values = {name: torch.cat([sound[name][:-values], t[-values:]]) for name, t in fused.items()}
    assert "attention reads it too" in judge(model, sound | but_the_values).text
    mostly = {name: t * scales(t.shape[1]) ** 0.8 for name, t in fused.items()}
    assert "attention reads it too" in judge(model, sound | mostly).text


def test_an_offset_is_named_on_top_of_smoothing(judge, load):
    model = _, tensors = load("llama")
    changes = smoothed(tensors, NORM, ("gate_proj", "up_proj"))
    report = judge(model, changes | {name: tensor + 1 for name, tensor in named(changes, NORM).items()})
    assert (parts(report), f"{NORM} is offset by +1" in report.text) == ({"input_norm"}, True)


def test_one_wrong_value_in_a_smoothed_norm_does_not_hide_in_gptq(load, save, diff, tmp_path):
    config, tensors = load("llama", hidden_size=128, intermediate_size=256)
    changes = smoothed(tensors, NORM, ("gate_proj", "up_proj"))
    changes[f"model.layers.1.{NORM}"][scales(128).argsort()[80]] *= 1.5
    quantize_checkpoint(save(config, tensors | changes), tmp_path / "gptq", "gptq")
    report = diff((config, tensors), tmp_path / "gptq")
    assert report.found == {(1, "gate", "changed"), (1, "up", "changed")}
    assert "the scale that the norm before it has in input" in report.text


def test_a_broken_down_does_not_put_the_blame_on_the_scales_of_up(judge, load):
    model = _, tensors = load("llama")
    changes = moved_scales(tensors, "up_proj", "down_proj")
    name = "model.layers.0.mlp.down_proj.weight"
    report = judge(model, changes | {name: changes[name].flip(0)})
    assert (0, "up", "rescaled") in report.found
    assert "down does not make up" not in report.text


def test_a_rescaled_norm_of_unknown_code_is_unconfirmed(diff, load):
    config, tensors = load("llama")
    config |= {"model_type": "new"}
    report = diff((config, tensors), (config, tensors | smoothed(tensors, NORM, ("gate_proj", "up_proj"))))
    assert (report.code, "what else reads" in report.text) == (2, True)
    assert {change["keeps_function"] for change in report["changes"] if change["relation"] == "rescaled"} == {None}


def test_another_epsilon_is_another_function(judge, load):
    assert parts(judge(load("llama"), {}, rms_norm_eps=0.01)) == {"norm's epsilon"}


def test_scales_between_up_and_down(judge, load):
    model = _, tensors = load("llama", mlp_bias=True)
    changes = moved_scales(tensors, "up_proj", "down_proj")
    assert judge(model, changes).code == 0
    assert "its rows are scaled" in judge(model, named(changes, "up_proj")).text
    assert parts(judge(model, named(changes, "weight"))) == {"up_bias"}
    assert judge(model, moved_scales(tensors, "gate_proj", "down_proj")).code == 1
    name = "model.layers.0.mlp.up_proj.weight"
    changes[name][5] *= 2
    assert "the scale that up has in channel 5" in judge(model, changes).text


@pytest.mark.parametrize(
    ("activation", "power", "code"), [("relu", 1, 0), ("relu2", 2, 0), ("relu2", 1, 1), ("gelu", 1, 1)]
)
def test_a_plain_ffn_lets_scales_through_only_some_activations(judge, load, activation, power, code):
    model = load("gpt_neox", hidden_act=activation)
    assert judge(model, moved_scales(model[1], "dense_h_to_4h", "dense_4h_to_h", power)).code == code


def test_scales_do_not_pass_through_an_inner_norm(judge, load):
    model = load("bitnet")
    assert "does not pass through the norm" in judge(model, moved_scales(model[1], "up_proj", "down_proj")).text


def channels(tensors, order, roles=("gate_proj", "up_proj", "down_proj")):
    """Channel -1 is zero."""
    changes = {}
    for name, tensor in named(tensors, *roles).items():
        rows = tensor.T if "down" in name else tensor
        rows = torch.cat([rows, torch.zeros_like(rows[:1])])[order]
        changes[name] = (rows.T if "down" in name else rows).contiguous()
    return changes


def test_reordered_channels(judge, load):
    model = config, tensors = load("llama")
    order = random(config["intermediate_size"]).argsort()
    reordered = channels(tensors, order)
    assert judge(model, reordered | moved_scales(reordered, "up_proj", "down_proj")).code == 0
    assert "another order than down" in judge(model, channels(tensors, order, ("gate_proj", "up_proj"))).text


def test_padded_channels(judge, load, diff):
    model = config, tensors = load("llama")
    order = list(range(config["intermediate_size"]))
    padded, wider = channels(tensors, [*order[:9], -1, -1, *order[9:], -1]), {"intermediate_size": len(order) + 3}
    assert judge(model, padded, **wider).relations == {"padded", "identical"}
    assert diff(model, (config | wider, tensors | padded), "--tolerance", 0).code == 1
    at_the_end = channels(tensors, [*order, -1, -1, -1], ("down_proj",))
    assert "padded in other places" in judge(model, padded | at_the_end, **wider).text
    filled = {name: torch.where(tensor == 0, random(*tensor.shape), tensor) for name, tensor in padded.items()}
    assert judge(model, padded | named(filled, "gate", "up"), **wider).code == 0
    assert "are not zero" in judge(model, filled, **wider).text
    unset = {name: torch.where(tensor == 0, torch.nan, tensor) for name, tensor in named(padded, "up").items()}
    assert judge(model, padded | unset, **wider).code == 1


def test_pruned_channels(judge, load):
    model = config, tensors = load("llama")
    order, narrower = list(range(config["intermediate_size"])), {"intermediate_size": config["intermediate_size"] - 8}
    pruned = channels(tensors, order[:4] + order[12:])
    assert "all matrices keep the same" in judge(model, pruned, **narrower).text
    assert (
        "keeps other channels" in judge(model, pruned | channels(tensors, order[:-8], ("down_proj",)), **narrower).text
    )


def test_experts_have_to_stay_in_their_groups(judge, load):
    model = _, tensors = load("deepseek_v3", n_routed_experts=8, n_group=2, topk_group=1, num_experts_per_tok=2)
    for order, code in (([3, 2, 1, 0, 4, 5, 6, 7], 0), ([4, 5, 6, 7, 0, 1, 2, 3], 0), ([0, 4, 2, 6, 1, 5, 3, 7], 1)):
        changes = {name: tensor[order] for name, tensor in named(tensors, "mlp.gate.").items()}
        for number, source in enumerate(order):
            own = named(tensors, f".experts.{source}.")
            changes |= {name.replace(f".experts.{source}.", f".experts.{number}."): t for name, t in own.items()}
        assert judge(model, changes).code == code


def rotated(tensors, rotation):
    """As SpinQuant does it: the norms are folded into their readers first."""
    changes = {}
    for name, tensor in tensors.items():
        layer = ".".join(name.split(".")[:3])
        if "norm" in name:
            changes[name] = torch.ones_like(tensor)
        elif "o_proj" in name or "down_proj" in name:
            changes[name] = rotation.T @ tensor
        else:
            norm = (
                "model.norm.weight"
                if "lm_head" in name
                else f"{layer}.{NORM if 'mlp' in name else 'input_layernorm.weight'}"
            )
            changes[name] = (tensor * tensors.get(norm, 1)) @ rotation
    return changes


def test_a_rotation_is_one_and_the_same_everywhere(judge, load):
    model = config, tensors = load("llama", num_hidden_layers=3, tie_word_embeddings=False)
    rotation = torch.linalg.qr(random(config["hidden_size"], config["hidden_size"])).Q
    sound, other = rotated(tensors, rotation), rotated(tensors, rotation.T)
    assert judge(model, sound).relations == {"rotated", "rescaled"}
    assert "embeddings were not rotated" in judge(model, sound | named(tensors, "embed_tokens")).text
    assert judge(model, sound | named(tensors, "1.mlp.down")).found == {(1, "down", "changed")}
    report = judge(model, sound | named(other, "1.mlp"))
    assert report.found == {(1, part, "rotated") for part in ("gate", "up", "down")}
    assert judge(model, sound | named(other, "down_proj")).code == 1


def test_a_wrong_packing_is_named_through_a_rotation(judge, load):
    model = config, tensors = load("llama", num_hidden_layers=3, tie_word_embeddings=False)
    sound = rotated(tensors, torch.linalg.qr(random(config["hidden_size"], config["hidden_size"])).Q)
    wrong = {name: t.unflatten(1, (-1, 2)).flip(2).flatten(1) for name, t in named(sound, "1.mlp.up").items()}
    assert judge(model, sound | wrong).found == {(1, "up", "misread")}


def test_scales_so_uneven_that_rounding_ruins_the_matrix(load, save, diff, tmp_path):
    config, tensors = load("llama", hidden_size=64, intermediate_size=128)
    s = torch.where(torch.arange(64) % 16 == 0, 1.0, 1e-3)
    changes = {name: tensor / s for name, tensor in named(tensors, NORM).items()}
    changes |= {name: tensor * s for name, tensor in named(tensors, "gate_proj", "up_proj").items()}
    quantize_checkpoint(save(config, tensors | changes), tmp_path / "int4", "packed_ct")
    report = diff((config, tensors), tmp_path / "int4")
    assert (report.code, "so uneven" in report.text) == (1, True)


def test_the_rounding_of_a_huge_value_is_no_scale_of_its_channel(load, save, diff, tmp_path):
    config, tensors = load("llama", hidden_size=256, intermediate_size=128)
    down = "model.layers.0.mlp.down_proj.weight"
    s = scales(128)
    # One step of this group is 1/6.5 of its largest value, so 0.55 steps round up to nearly twice as much.
    tensors[down][3, :2] = torch.tensor([6.5, 0.55]) * s[:2] * 60 * tensors[down].std()
    quantize_checkpoint(
        save(config, tensors | moved_scales(tensors, "up_proj", "down_proj")), tmp_path / "q", "packed_ct"
    )
    assert diff((config, tensors), tmp_path / "q").code == 0


def test_an_unquantized_matrix_is_not_blamed_for_the_error_of_the_fitted_rotation(load, diff):
    config, tensors = load("llama", num_hidden_layers=3, tie_word_embeddings=False)
    sound = rotated(tensors, torch.linalg.qr(random(config["hidden_size"], config["hidden_size"])).Q)
    coarse = {name: t.bfloat16() for name, t in named(sound, "gate_proj", "down_proj").items()}
    assert diff((config, tensors), (config, sound | coarse)).code == 0
