"""FFNs and mixtures with more than the usual parts. Each fault is planted in transformers' code, and must show."""

import importlib
import inspect
import re
import shutil
import textwrap
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

from ffn_inspect import inspect_model, verify_model
from fixtures.tiny import model_class

# Model type, class, a piece of its `forward`, the fault that replaces it, and a part that must then be a mismatch.
FAULTS = [
    ("switch_transformers", "SwitchTransformersExperts", " * routing_weights[top_x, idx, None]", "", "router"),
    ("longcat_flash", "LongcatFlashMoE", "hidden_states * identity_weights", "hidden_states * 0", "routed_sum"),
    ("longcat_flash", "LongcatFlashTopkRouter", "softmax(dim=-1)", "sigmoid()", "router"),
    ("jetmoe", "JetMoeMoE", " + self.bias", "", "routed_sum"),
    ("jetmoe", "JetMoeMoE", "chunk(2, dim=-1)", "chunk(2, dim=-1)[::-1]", "routed_experts"),
    ("ernie4_5_vl_moe", "Ernie4_5_VLMoeMoeStatics", " + self.e_score_correction_bias.squeeze()", "", "router"),
    ("ernie4_5_vl_moe", "Ernie4_5_VLMoeMoeBlock", " + shared_output", "", "sum"),
    ("zaya", "ZayaRouter", "router_states * self.router_states_scale", "router_states", "router"),
    ("zaya", "ZayaRouterMLP", "self.norm(hidden_states)", "hidden_states", "router"),
    ("inkling_text", "InklingSharedExperts", " * gammas", " * gammas.flip(0)", "sum"),
    ("inkling_text", "InklingTopkRouter", " * self.global_scale.float()", "", "routed_sum"),
    ("inkling_mm_model", "InklingTopkRouter", "logsumexp(topk_log_probs", "logsumexp(topk_log_probs[:, :4]", "router"),
    ("ergo", "ErgoExpertNorm", " * weight[expert_ids]", "", "routed_experts"),
    ("ergo", "ErgoSharedExpert", "self.norm(hidden_states)", "hidden_states", "shared_experts"),
    ("muse_spark", "MuseSparkTextInputScaledRMSNorm", "1.0 + self.weight", "self.weight", "routed_experts"),
    ("muse_spark_text", "MuseSparkMoE", "self.pre_expert_norm(hidden_states)", "hidden_states", "routed_sum"),
    ("nllb-moe", "NllbMoeTop2Router", "self.classifier(hidden_states)", "2 * self.classifier(hidden_states)", "router"),
    ("convnextv2", "ConvNextV2GRN", "(hidden_states * norm_features)", "hidden_states", "dense"),
    ("levit", "MLPLayerWithBN", "hidden_state.flatten(0, 1)", "1.01 * hidden_state.flatten(0, 1)", "dense"),
    ("pp_lcnet_v4", "PPLCNetV4ConvLayer", "normalization(hidden_state)", "normalization(hidden_state + 0.1)", "dense"),
    ("fastspeech2_conformer", "FastSpeech2ConformerMultiLayeredConv1d", "(-1, 1)", "(-1, 1).flip(-1)", "dense"),
    ("vits", "VitsFeedForward", "self.padding)", "[2, 0])", "dense"),
    ("squeezebert", "ConvActivation", "self.act(output)", "self.act(output).roll(36, 1)", "dense"),
    ("zamba2", "Zamba2MLP", "gate_up_state + self", "gate_up_state + 0 * self", "dense"),
    ("gradium_phonon_tts", "GradiumPhononTTSFlowResBlock", "self.act_fn(self.fc1", "torch.relu(self.fc1", "dense"),
    ("ibert", "IBertIntermediate", "return hidden_states", "return hidden_states.relu()", "dense"),
    ("pegasus_x", "PegasusXEncoderLayer", "self.activation_fn(self.fc1(hidden", "torch.relu(self.fc1(hidden", "dense"),
]  # fmt: skip
TYPES = [*dict.fromkeys(model_type for model_type, *_ in FAULTS if model_type != "nllb-moe")]
MIXTURES = ["switch_transformers", "longcat_flash", "jetmoe", "ernie4_5_vl_moe", "zaya", "inkling_text", "ergo"]
FAULTY_IN_5_17 = {
    "switch_transformers": "this transformers never drops a token",
    "longcat_flash": "this transformers expects a matrix for each zero expert",
}
IN_MEMORY = {
    "ernie4_5_vl_moe": {"model.layers": "model.language_model.layers", "vision_model": "vision_tower"},
    "ergo": {"layers.1.feed_forward": "model.layers.1.mlp"},
}


@pytest.fixture
def model(tiny):
    def folder(model_type, **overrides):
        if model_type not in CONFIG_MAPPING:
            pytest.skip("this transformers is older than the type")
        if model_type in FAULTY_IN_5_17 and version("transformers").startswith("5.17."):
            pytest.skip(FAULTY_IN_5_17[model_type])
        return tiny(model_type, **overrides)

    return folder


@pytest.fixture
def rewrite(monkeypatch):
    def in_forward(model_type, class_name, right, wrong):
        module = importlib.import_module(CONFIG_MAPPING[model_type].__module__.replace("configuration_", "modeling_"))
        source = textwrap.dedent(inspect.getsource(getattr(module, class_name).forward))
        if right not in source:
            pytest.skip("this release of transformers words it otherwise")
        names = dict(vars(module))
        exec(source.replace(right, wrong), names)
        monkeypatch.setattr(getattr(module, class_name), "forward", names["forward"])

    return in_forward


def parts_with(verification, status):
    return {verdict.part for verdict in verification.blocks if verdict.status == status}


@pytest.mark.parametrize("model_type", TYPES)
def test_it_agrees_with_transformers(model, model_type):
    verification = verify_model(model(model_type), all_experts=True)
    assert verification.status == "verified", [verdict.reason for verdict in verification.blocks]


@pytest.mark.parametrize(("model_type", "class_name", "right", "wrong", "part"), FAULTS)
def test_a_planted_fault_is_a_mismatch(model, rewrite, model_type, class_name, right, wrong, part):
    folder = model(model_type)
    rewrite(model_type, class_name, right, wrong)
    assert part in parts_with(verify_model(folder), "mismatch")


def test_a_skip_is_verified_if_a_probe_takes_it_and_named_if_none_does(model, altered, rewrite):
    def with_skip_bias(bias):
        def change(tensors):
            for layer in (0, 1):
                tensors[f"model.layers.{layer}.mlp.gate.balancing_biases"].zero_()[-1] = bias

        return verify_model(altered(model("zaya"), change), layers=[0])

    never, sometimes = with_skip_bias(-1), with_skip_bias(0.05)
    assert (never.status, never.blocks[0].notes) == ("verified", ("not covered: skipping, which no probe chose",))
    assert (sometimes.status, sometimes.blocks[0].notes) == ("verified", ())
    rewrite("zaya", "ZayaRouter", "router_probs.masked_fill(skip_expert, 0)", "router_probs")
    assert "router" in parts_with(with_skip_bias(0.05), "mismatch")


@pytest.mark.parametrize(
    ("model_type", "name", "change"),
    [
        ("zaya", "model.layers.1.mlp.gate.router_states_scale", None),
        ("ernie4_5_vl_moe", "model.layers.1.mlp.gate.weight", None),
        ("ergo", "layers.1.feed_forward.expert_output_norm.scale", lambda tensor: tensor[:-1]),
        ("muse_spark_text", "layers.1.mlp.pre_expert_norm.weight", lambda tensor: tensor[:-1]),
        ("jetmoe", "model.layers.1.mlp.bias", lambda tensor: tensor[:-1]),
        ("levit", "encoder.stages.0.layers.1.module.linear_up.batch_norm.running_var", lambda tensor: tensor[:-1]),
        ("inkling_text", "model.layers.1.mlp.gate.global_scale", lambda tensor: tensor * torch.nan),
    ],
)
def test_a_missing_or_spoilt_tensor_is_unconfirmed(model, altered, model_type, name, change):
    def spoil(tensors):
        tensor = tensors.pop(name)
        if change:
            tensors[name] = change(tensor)

    assert verify_model(altered(model(model_type), spoil), layers=[1]).status == "unconfirmed"


def test_tokens_dropped_at_capacity_are_no_mismatch(model, tmp_path):
    verification = verify_model(model("switch_transformers", expert_capacity=2), export=tmp_path / "vectors")
    assert parts_with(verification, "verified") == {"dense", "router", "routed_experts", "routed_sum"}
    assert "past 2 in a sequence" in verification.inspection.mixtures[0].routing.text
    assert any("not exported" in note and "capacity" in note for note in verification.notes)


def test_another_capacity_is_not_confirmed(model, rewrite):
    folder = model("switch_transformers")
    rewrite("switch_transformers", "SwitchTransformersTop1Router", "<= self.expert_capacity", "< self.expert_capacity")
    assert parts_with(verify_model(folder), "unconfirmed") == {"router"}


def test_nllb_is_confirmed_only_by_code_that_follows_its_router(model, monkeypatch):
    from transformers.models.nllb_moe.modeling_nllb_moe import NllbMoeExperts

    def with_experts(choose):
        def forward(experts, x, mask, weights):
            y = torch.zeros_like(x)
            for number in range(weights.shape[1]):
                (rows,) = weights[:, number].nonzero(as_tuple=True)
                y[rows] += 0.8 * weights[rows, number, None] * experts[f"expert_{choose(number)}"](x[rows])
            return y

        monkeypatch.setattr(NllbMoeExperts, "forward", forward)
        return verify_model(model("nllb-moe"))

    assert with_experts(lambda number: number).status == "verified"
    assert parts_with(with_experts(lambda number: number % 2), "unconfirmed") == {"routed_sum"}


def test_image_tokens_must_reach_the_image_experts(model, rewrite):
    folder = model("ernie4_5_vl_moe")
    rewrite("ernie4_5_vl_moe", "Ernie4_5_VLMoeMoeBlock", "if moe_mm_token_type_ids is not None", "if False")
    statuses = {v.name: v.status for v in verify_model(folder, layers=[1]).blocks if v.part == "sum"}
    assert statuses["model.layers.1.mlp"] == "verified"
    assert statuses["model.layers.1.mlp.vision_moe"] != "verified"


def test_each_layer_of_zamba2_has_its_own_adapter(model):
    folder = model("zamba2", num_hidden_layers=4, layers_block_type=["linear_attention", "hybrid"] * 2)
    (verdict,) = verify_model(folder).blocks
    assert verdict.status == "verified"
    assert verdict.notes == ("not covered: the adapters of 1 other layer that this FFN serves too",)


@pytest.mark.parametrize("model_type", MIXTURES)
def test_the_whole_module_passes_as_an_engine_and_fails_if_spoilt(model, model_type):
    """With all experts loaded by `from_pretrained`, and none stood in for."""
    folder = model(model_type)
    layer = inspect_model(folder).mixtures[0].layer
    loaded = model_class(model_type).from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def engine(name, x):
        path = name.removesuffix(".vision_moe")
        types = {"moe_mm_token_type_ids": torch.ones(len(x), 1)} if path != name else {}
        for stored, in_memory in IN_MEMORY.get(model_type, {}).items():
            path = path.replace(stored, in_memory)
        output = loaded.get_submodule(path)(x[:, None], **types)
        return (output[0] if isinstance(output, tuple) else output).reshape(x.shape)

    right = verify_model(folder, layers=[layer], against=engine, all_experts=True, device="cpu")
    assert {verdict.status for verdict in right.engine} == {"verified"}
    wrong = verify_model(folder, layers=[layer], against=lambda name, x: engine(name, x).roll(1, -1), device="cpu")
    assert {verdict.status for verdict in wrong.engine} == {"mismatch"}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("ergo", {"num_experts": 64}),  # a square router, whose shape does not show that it is stored turned
        ("ernie4_5_vl_moe", {"text_config.moe_num_experts": 64}),
        ("ernie4_5_vl_moe", {"text_config.moe_num_shared_experts": 0}),
        ("longcat_flash", {"n_routed_experts": 4, "zero_expert_num": 4, "moe_topk": 6}),
        ("vits", {"ffn_dim": 64}),  # a square convolution, which has the shape of stacked experts
    ],
)
def test_sizes_at_the_edges_are_no_false_alarm(model, cli, model_type, overrides):
    folder = model(model_type, **overrides)
    assert verify_model(folder).status == "verified"
    assert cli("check", folder).code == 0


def test_nllb_with_two_experts_is_not_blamed_for_transformers(model):
    verification = verify_model(model("nllb-moe", num_experts=2))
    assert verification.status == "unconfirmed"
    assert all("a fault of transformers" in v.reason for v in verification.blocks if v.part == "routed_sum")


def without(name):
    return lambda tensors: tensors.pop(name)


def shortened(name):
    return lambda tensors: tensors.update({name: tensors[name][..., :-1].contiguous()})


ZAMBA2 = {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}
ADAPTERS = "model.layers.1.shared_transformer.feed_forward.gate_up_proj_adapter_list"


@pytest.mark.parametrize(
    ("model_type", "overrides", "spoil"),
    [
        ("zamba2", ZAMBA2, without(f"{ADAPTERS}.1.0.weight")),
        ("zamba2", ZAMBA2, shortened(f"{ADAPTERS}.1.1.weight")),
        ("convnextv2", {}, shortened("encoder.stages.0.layers.1.pwconv1.bias")),
        (
            "inkling_text",
            {},
            lambda tensors: tensors.pop(next(n for n in tensors if re.search(r"\.experts\.(w2|down)", n))),
        ),
    ],
)
def test_a_layer_is_not_verified_by_what_is_left_of_it(model, altered, model_type, overrides, spoil):
    folder = altered(model(model_type, **overrides), spoil)
    assert verify_model(folder, all_layers=True).status == verify_model(folder, layers=[1]).status == "unconfirmed"


def test_a_lost_gate_is_a_difference(model, altered, cli):
    whole = model("inkling_text")
    assert cli("diff", whole, altered(whole, without("model.layers.1.mlp.shared_experts.gate_proj"))).code == 1


@pytest.mark.parametrize(
    ("model_type", "spoil", "code"),
    [
        ("convnextv2", without("encoder.stages.0.layers.1.grn.weight"), "FFN217"),
        ("levit", shortened("encoder.stages.0.layers.1.module.linear_up.batch_norm.running_var"), "FFN217"),
        ("jetmoe", without("model.layers.1.mlp.bias"), "FFN217"),
        ("zaya", without("model.layers.1.mlp.gate.router_mlp.fc1.weight"), "FFN217"),
        ("muse_spark_text", without("layers.1.mlp.pre_expert_proj.weight"), "FFN217"),
        ("jetmoe", shortened("model.layers.1.mlp.bias"), "FFN227"),
        ("jetmoe", shortened("model.layers.1.mlp.router.layer.weight"), "FFN227"),
        ("zaya", shortened("model.layers.1.mlp.gate.router_mlp.fc2.weight"), "FFN227"),
        ("muse_spark_text", shortened("layers.1.mlp.pre_expert_norm.weight"), "FFN227"),
        ("nllb-moe", shortened("model.encoder.layers.1.ffn.experts.expert_3.fc1.bias"), "FFN209"),
    ],
)
def test_check_finds_a_part_that_transformers_cannot_load(model, altered, cli, model_type, spoil, code):
    assert cli("check", model(model_type)).code == 0
    outcome = cli("check", altered(model(model_type), spoil))
    assert outcome.code == 1
    assert f"error {code}" in outcome.out


@pytest.mark.parametrize(("format", "status"), [("mlx", "verified"), ("pt", "unconfirmed")])
def test_experts_are_joined_by_name_only_for_mlx(model, tmp_path, format, status):
    """mlx-lm stacks each projection under `switch_mlp`, also when it does not quantize."""
    folder = shutil.copytree(model("qwen3_moe"), tmp_path / "converted")
    tensors = load_file(folder / "model.safetensors")
    stacks = {}
    for name in sorted((name for name in tensors if ".experts." in name), key=lambda name: int(name.split(".")[-3])):
        stacks.setdefault(re.sub(r"experts\.\d+", "switch_mlp", name), []).append(tensors.pop(name))
    tensors |= {name: torch.stack(experts) for name, experts in stacks.items()}
    save_file(tensors, folder / "model.safetensors", {"format": format})
    assert verify_model(folder).status == status


@pytest.mark.parametrize("model_type", ["vits", "squeezebert"])
def test_convolutions_can_be_compared(model, altered, cli, model_type):
    def spoil(tensors):
        name = next(name for name in tensors if re.search(r"(conv_1|intermediate\.conv1d)\.weight", name))
        tensors[name] = tensors[name].flip(1)

    folder = model(model_type)
    assert cli("diff", folder, folder).code == 0
    assert cli("diff", folder, altered(folder, spoil)).code == 1
