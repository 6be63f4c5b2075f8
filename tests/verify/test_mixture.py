import pytest
from transformers.models.deepseek_v3 import modeling_deepseek_v3
from transformers.models.mixtral import modeling_mixtral

from ffn_inspect import verify_model
from fixtures.hub_fixture import hub  # noqa: F401
from fixtures.quantized import quantize_checkpoint


def by_part(verification):
    return {verdict.part: verdict for verdict in verification.blocks}


def statuses(verification):
    return {part: verdict.status for part, verdict in by_part(verification).items()}


@pytest.mark.parametrize(
    "model_type", ["mixtral", "qwen2_moe", "deepseek_v3", "deepseek_v4", "llama4_text", "dbrx", "nemotron_h", "laguna"]
)
def test_each_part_agrees_with_transformers(tiny, model_type):
    verification = verify_model(tiny(model_type))
    assert verification.status == "verified", [verdict.reason for verdict in verification.blocks]
    assert {"router", "routed_experts", "routed_sum"} <= by_part(verification).keys()
    assert ("sum" in by_part(verification)) == ("shared_experts" in by_part(verification))


def test_latent_experts(tiny):
    verification = verify_model(tiny("nemotron_h", moe_latent_size=32))
    assert "latent_down" in verification.inspection.mixtures[0].weights
    assert verification.status == "verified"


def test_stacked_mxfp4_experts(tiny, tmp_path):
    quantize_checkpoint(tiny("gpt_oss", intermediate_size=64), tmp_path, "mxfp4_gpt_oss")
    assert verify_model(tmp_path, all_experts=True).status == "verified"


def test_experts_with_biases_that_mlx_lm_split_are_interleaved_again(tiny, altered):
    def split(tensors):  # as `sanitize` in mlx-lm's gpt_oss.py does
        for path in {name.rpartition(".")[0] for name in tensors if ".experts." in name}:
            for ending, kind in (("", "weight"), ("_bias", "bias")):
                both, down = (tensors.pop(f"{path}.{name}{ending}") for name in ("gate_up_proj", "down_proj"))
                for role, tensor in (("gate", both[..., ::2]), ("up", both[..., 1::2]), ("down", down)):
                    tensors[f"{path}.{role}_proj.{kind}"] = (tensor.mT if kind == "weight" else tensor).contiguous()

    scheme = {"group_size": 32, "bits": 4}
    folder = altered(tiny("gpt_oss"), split, quantization=scheme, quantization_config=scheme)
    assert verify_model(folder, all_experts=True).status == "verified"


def test_few_experts_are_read_though_the_router_is_tested_on_all(tiny, hub, monkeypatch):  # noqa: F811
    # Untrained experts are also set against samples of their neighbours, and a sample is all of so small an expert.
    monkeypatch.setattr("ffn_inspect.verify.run.judge_weights", lambda *arguments: ())
    folder = tiny("mixtral", intermediate_size=1024)
    parts = by_part(verify_model(hub.add("org/moe", folder)))
    assert [verdict.status for verdict in parts.values()] == ["verified"] * 3
    assert len(parts["routed_experts"].experts) == 2
    assert parts["router"].experts == tuple(range(12))
    assert hub.bytes_sent("safetensors") < 3 * (3 * 1024 * 64 * 4)


def test_all_experts_finds_the_one_that_is_broken(tiny, altered):
    def spoil(tensors):
        tensors["model.layers.0.block_sparse_moe.experts.11.w2.weight"][0, 0] = float("nan")
        tensors["model.layers.0.block_sparse_moe.experts.10.w2.weight"].zero_()

    assert by_part(verify_model(tiny("mixtral"), all_experts=True))["routed_experts"].experts == tuple(range(12))
    experts = by_part(verify_model(altered(tiny("mixtral"), spoil), all_experts=True))["routed_experts"]
    assert experts.status == "unconfirmed"
    assert experts.notes == ("left out for an output of zero: experts 10", "this concerns only experts 11")


def test_a_router_with_another_rule_is_named(tiny, monkeypatch):
    def forward(router, x):
        logits = x.reshape(-1, x.shape[-1]) @ router.weight.T
        return logits, *logits.softmax(-1).topk(2)

    folder = tiny("mixtral")
    monkeypatch.setattr(modeling_mixtral.MixtralTopKRouter, "forward", forward)
    verification = verify_model(folder)
    assert statuses(verification) == {"router": "mismatch", "routed_experts": "verified", "routed_sum": "mismatch"}
    assert verification.blocks[0].mistake == "weights not renormalised"


def test_a_scale_that_the_router_check_lets_pass_fails_in_the_sum(tiny, monkeypatch):
    folder, construct = tiny("deepseek_v3"), modeling_deepseek_v3.DeepseekV3MoE.__init__

    def with_another_scale(module, config):
        config.routed_scaling_factor = 2.5**2
        construct(module, config)

    monkeypatch.setattr(modeling_deepseek_v3.DeepseekV3MoE, "__init__", with_another_scale)
    routed = by_part(verify_model(folder, layers=[1]))["routed_sum"]
    assert (routed.status, routed.mistake) == ("mismatch", "routed scale applied twice")


def test_what_cannot_be_recomputed_whole_is_unconfirmed_and_its_experts_still_verify(tiny):
    verification = verify_model(tiny("nllb-moe", second_expert_policy="sampling"))
    assert verification.status == "unconfirmed"
    assert statuses(verification)["routed_experts"] == "verified"


def test_a_missing_expert_is_not_passed_over(tiny, altered):
    def drop(tensors):
        for name in [name for name in tensors if ".experts.11." in name]:
            del tensors[name]

    verification = verify_model(altered(tiny("mixtral"), drop))
    assert set(statuses(verification).values()) == {"unconfirmed"}


def test_a_router_of_zeros_verifies_nothing(tiny, altered):
    folder = altered(tiny("mixtral"), lambda tensors: tensors["model.layers.0.block_sparse_moe.gate.weight"].zero_())
    expected = {"router": "unconfirmed", "routed_experts": "verified", "routed_sum": "unconfirmed"}
    assert statuses(verify_model(folder)) == expected
