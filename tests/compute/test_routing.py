import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from transformers import DeepseekV3Config, NemotronHConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMoE
from transformers.models.phimoe.modeling_phimoe import sparsemixer

from ffn_inspect.compute.mixture import choose, combined, routed_output
from ffn_inspect.compute.probing.routing_mistakes import agrees, identify_routing, routing_mistakes
from ffn_inspect.compute.routing import Choice, margins, route
from ffn_inspect.detect.routing.rule import Mixture, Routing
from ffn_inspect.errors import InspectError

DEEPSEEK = Routing(
    score="sigmoid",
    top_k=8,
    selection_bias=True,
    groups=8,
    groups_kept=4,
    group_score="top2_sum",
    renormalize=True,
    scale=2.5,
)
ALL = torch.ones(200, dtype=torch.bool)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


LOGITS, BIAS = randn(200, 64), 0.5 + 0.1 * randn(64, seed=1)


def deepseek_router(bias=BIAS, **changes):
    """transformers' own router, with the identity for a matrix so that it is given logits."""
    config = DeepseekV3Config(hidden_size=64, n_routed_experts=64, **changes)
    router = DeepseekV3TopkRouter(config)
    router.weight.data, router.e_score_correction_bias = torch.eye(64), bias
    with torch.no_grad():
        *_, weights, experts = router(LOGITS)
    return Choice(experts, weights)


def test_route_is_deepseeks_router():
    assert agrees(route(DEEPSEEK, LOGITS, BIAS), deepseek_router(), ALL, 1e-6)


def test_a_real_router_is_identified_without_a_hint():
    assert identify_routing(Routing(), LOGITS, BIAS, deepseek_router()) == DEEPSEEK


@pytest.mark.parametrize("jitter", [0.01, 0.2])
def test_sparsemixer_is_phimoes(jitter):
    weights, experts = sparsemixer(LOGITS, jitter, training=False)
    assert (weights < 0.9).any()
    assert agrees(
        route(Routing(score="sparsemixer", top_k=2, jitter=jitter), LOGITS), Choice(experts, weights), ALL, 1e-6
    )


def weighed_by(values):
    experts = deepseek_router().experts
    return Choice(experts, 2.5 * values(experts))


@pytest.mark.parametrize(
    ("mistake", "engine"),
    [
        ("routed scale applied twice", lambda: deepseek_router(routed_scaling_factor=6.25)),
        ("routed scale left out", lambda: deepseek_router(routed_scaling_factor=1.0)),
        ("weights not renormalised", lambda: deepseek_router(norm_topk_prob=False)),
        ("expert groups ignored", lambda: deepseek_router(n_group=1, topk_group=1)),
        ("selection bias ignored", lambda: deepseek_router(torch.zeros(64))),
        ("selection bias rounded to bfloat16", lambda: deepseek_router(BIAS.bfloat16().float())),
        ("raw logits used as weights", lambda: weighed_by(lambda experts: LOGITS.gather(1, experts))),
        (
            "selection bias used in the weights",
            lambda: weighed_by(lambda e: torch.nn.functional.normalize((LOGITS.sigmoid() + BIAS).gather(1, e), p=1)),
        ),
    ],
)
def test_each_mistake_alone_explains_an_engine_that_makes_it(mistake, engine):
    observed = engine()
    assert not agrees(route(DEEPSEEK, LOGITS, BIAS), observed, ALL, 1e-5)
    mistakes = routing_mistakes(DEEPSEEK, LOGITS, BIAS)
    assert [name for name, choice in mistakes.items() if agrees(choice, observed, ALL, 1e-5)] == [mistake]


def test_a_plain_rule_leaves_no_room_for_most_mistakes():
    assert set(routing_mistakes(Routing(score="softmax", top_k=2), LOGITS)) == {
        "weights renormalised",
        "raw logits used as weights",
        "sigmoid scores instead of softmax",
        "sqrt-softplus scores instead of softmax",
    }


rules = st.builds(
    Routing,
    score=st.sampled_from(["softmax", "sigmoid", "sqrt_softplus"]),
    top_k=st.integers(3, 8),
    selection_bias=st.booleans(),
    biases_logits=st.booleans(),
    groups=st.sampled_from([1, 4, 8]),
    groups_kept=st.integers(1, 2),
    group_score=st.sampled_from(["max", "top2_sum"]),
    renormalize=st.booleans(),
    scale=st.sampled_from([1.0, 1.5, 2.827]),
).map(Routing.simplified)


@given(rules)
def test_any_rule_is_identified_from_its_choices(rule):
    bias = (BIAS - 0.5) * (0.1 if rule.score == "softmax" and not rule.biases_logits else 1)
    assert identify_routing(Routing(), LOGITS, bias, route(rule, LOGITS, bias)) == rule


@given(rules)
def test_tokens_with_a_margin_keep_their_experts_under_noise(rule):
    noisy = LOGITS + 1e-4 * randn(200, 64, seed=2).clamp(-1, 1)
    safe = margins(rule, LOGITS, BIAS) > 2e-3
    assert safe.sum() > 20
    assert agrees(route(rule, LOGITS, BIAS), route(rule, noisy, BIAS), safe, 1e-3)


def test_ties_of_experts_and_of_groups_have_no_margin():
    rule = Routing(score="sigmoid", top_k=1)
    assert margins(rule, torch.tensor([[1.0, 1.0, 0.0, 0.0], [2.0, 1.0, 1.0, 0.0]])).gt(0).tolist() == [False, True]
    grouped = replace(rule, groups=2, group_score="top2_sum")
    assert margins(grouped, torch.tensor([[2.0, 1.0, 1.0, 2.0]])).item() == 0


def test_choices_that_follow_no_rule_are_not_identified():
    right = deepseek_router()
    assert identify_routing(DEEPSEEK, LOGITS, BIAS, Choice((right.experts + 1) % 64, right.weights)) is None
    assert identify_routing(DEEPSEEK, LOGITS, BIAS, Choice(right.experts, right.weights.flip(0))) is None


@pytest.mark.parametrize("rule", [Routing(top_k=2), Routing(score="softmax"), replace(DEEPSEEK, hashed=True)])
def test_an_incomplete_rule_is_refused(rule):
    with pytest.raises(InspectError):
        route(rule, LOGITS)


@torch.no_grad()
def test_latent_experts_are_nemotrons():
    sizes = {"hidden_size": 32, "moe_latent_size": 8, "moe_intermediate_size": 16, "n_routed_experts": 6}
    block = NemotronHMoE(NemotronHConfig(**sizes, mlp_bias=True, experts_implementation="eager"))
    for seed, tensor in enumerate(block.parameters()):
        tensor.copy_(0.2 * randn(*tensor.shape, seed=seed))
    down, up, experts = block.fc1_latent_proj, block.fc2_latent_proj, block.experts
    parts = {"router": block.gate.weight, "latent_down": down.weight, "latent_up": up.weight}
    parts |= {"latent_down_bias": down.bias, "latent_up_bias": up.bias}
    rule = Routing(score="sigmoid", top_k=2, renormalize=True)
    mixture, x = Mixture(stack="layers", layer=0, path="layers.0.mixer", routing=rule, basis="catalog"), randn(20, 32)

    def expert(number, x):
        return (x @ experts.up_proj[number].T).relu().square() @ experts.down_proj[number].T

    routed = routed_output(mixture, parts, x, choose(mixture, parts, x), expert)
    torch.testing.assert_close(combined(mixture, parts, routed, block.shared_experts(x)), block(x[None])[0])
