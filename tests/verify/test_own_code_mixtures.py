"""The ways in which a repository's own code stores and runs its experts."""

import pytest

from ffn_inspect import check_model, verify_model
from fixtures.own_repository import (
    CONFIG,
    EXPERTS,
    HIDDEN,
    MIXTURE,
    MOE,
    ROUTED,
    ROUTER,
    SHAPES,
    WIDTH,
    code_with,
    verified,
)


@pytest.mark.parametrize(("top_k", "status"), [(2, "verified"), (3, "mismatch")])
def test_dropping_tokens_at_capacity_is_no_mismatch_and_hides_none(repository, top_k, status):
    capacity = "tokens, ranks = tokens[: 1 + len(x) // 4], ranks[: 1 + len(x) // 4]"
    # The count is computed with tensors, so that the rule under test is the config's and not one read from this code.
    moe = code_with(MOE, capacity=capacity).replace("topk(2)", f"topk(int(torch.ones({top_k}).sum()))")
    folder = repository(code_with(after="self.mlp = Moe(config)") + moe, MIXTURE, CONFIG | ROUTED)
    verification = verify_model(folder, trust_remote_code=True)
    assert verification.status == status
    assert any("capacity" in note for note in verification.notes)


def test_experts_in_a_stack_that_runs_one_at_a_time(repository):
    stack = """
class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Parameter(torch.empty(4, 40, 16)), nn.Parameter(torch.empty(4, 40, 16))
        self.down_proj = nn.Parameter(torch.empty(4, 16, 40))

    def forward(self, x, expert_idx):
        gate, up, down = (w.view(4, *w.shape[1:])[expert_idx] for w in (self.gate_proj, self.up_proj, self.down_proj))
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
"""
    moe = MOE.replace("nn.ModuleList(MLP(config, F.silu) for _ in range(4))", "Stack()")
    code = code_with(after="self.mlp = Moe(config)") + stack + moe.replace("[number](x[tokens])", "(x[tokens], number)")
    shapes = ROUTER | {f"layers.0.mlp.experts.{name}": (EXPERTS, *shape) for name, shape in SHAPES.items()}
    assert verified(repository(code, shapes, CONFIG | ROUTED)) == ("verified", "")


def test_a_mixture_with_a_router_for_images_is_run_on_text(repository):
    moe = MOE.replace("states):", "states, image_start_indices):")
    moe = moe.replace("self.gate(x)", "(self.image_gate if len(image_start_indices) else self.gate)(x)")
    code = code_with(after="self.mlp = Moe(config); self.mlp.image_gate = nn.Linear(16, 4, False)") + moe
    code = code.replace("        self.gate = ", "        self.audio_gate = nn.Linear(16, 4, False); self.gate = ")
    shapes = MIXTURE | {f"layers.0.mlp.{medium}_gate.weight": (EXPERTS, HIDDEN) for medium in ("image", "audio")}
    assert verified(repository(code, shapes, CONFIG | ROUTED), claim="swiglu") == ("verified", "")


@pytest.mark.parametrize(("claim", "status"), [("swiglu", "verified"), ("reglu", "mismatch")])
def test_experts_in_a_parameter_list_for_each_matrix(repository, claim, status):
    lists = """
class Lists(nn.Module):
    def __init__(self):
        super().__init__()
        for role, shape in {"gate": (40, 16), "up": (40, 16), "down": (16, 40)}.items():
            self.add_module(f"weight_{role}", nn.ParameterList(torch.empty(shape) for _ in range(4)))
        self.bias_up = nn.ParameterList(torch.empty(40) for _ in range(4))

    def forward(self, x, i):
        up = F.linear(x, self.weight_up[i], self.bias_up[i])
        return F.linear(F.silu(F.linear(x, self.weight_gate[i])) * up, self.weight_down[i])
"""
    moe = MOE.replace("nn.ModuleList(MLP(config, F.silu) for _ in range(4))", "Lists()")
    moe = moe.replace("self.experts[number](x[tokens])", "self.experts(x[tokens], number)")
    listed = {f"weight_{name.removesuffix('_proj')}": shape for name, shape in SHAPES.items()} | {"bias_up": (WIDTH,)}
    shapes = {f"layers.0.mlp.experts.{name}.{n}": shape for name, shape in listed.items() for n in range(EXPERTS)}
    config = CONFIG | ROUTED | {"intermediate_size": WIDTH * EXPERTS}
    folder = repository(code_with(after="self.mlp = Moe(config)") + moe + lists, ROUTER | shapes, config)
    assert verified(folder, claim=claim)[0] == status
    assert not check_model(folder).findings


@pytest.mark.parametrize(("claim", "status"), [("swiglu", "verified"), ("reglu", "mismatch")])
def test_experts_in_a_stack_for_each_projection(repository, claim, status):
    moe = """
class Stack(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(4, *shape))

    def forward(self, x, expert_size):
        return torch.cat([F.linear(rows, self.weight[n]) for n, rows in enumerate(x.split(expert_size))])

class Moe(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.input_linear, self.output_linear = nn.Linear(16, 4, False), Stack(80, 16), Stack(16, 40)

    def forward(self, states):
        x = states.flatten(0, 1)
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        order, sizes = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=4).tolist()
        g, u = self.input_linear(x[order // 2], sizes).chunk(2, -1)
        y = self.output_linear(F.silu(g) * u, sizes) * weights.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, order // 2, y).view_as(states)
"""
    shapes = {"layers.0.mlp.input_linear.weight": (4, 80, 16), "layers.0.mlp.output_linear.weight": (4, 16, 40)}
    folder = repository(code_with(after="self.mlp = Moe()") + moe, ROUTER | shapes, CONFIG | ROUTED)
    assert verified(folder, claim=claim)[0] == status


def test_a_mixture_may_manage_cuda_and_batch_its_experts(repository):
    bookkeeping = """torch.cuda.set_device(states.device.index)
        with torch.cuda.nvtx.range("moe"), torch.cuda.device(states.device):
            x = states.flatten(0, 1)"""
    moe = MOE.replace("x = states.flatten(0, 1)", bookkeeping).replace("(x[tokens])", "(x[None, tokens])[0]")
    code = code_with(after="self.mlp = Moe(config)").replace("self.act(g)", "self.act(g[:, :, :])") + moe
    assert verified(repository(code, MIXTURE, CONFIG | ROUTED), claim="swiglu") == ("verified", "")


@pytest.mark.parametrize(("activation", "status"), [("silu", "verified"), ("relu", "mismatch")])
def test_experts_may_be_told_how_many_tokens_each_has(repository, activation, status):
    moe = f"""
class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        for name, matrix in matrices().items():
            self.register_parameter(name, nn.Parameter(torch.empty(4, *matrix.weight.shape)))

    def forward(self, x, tokens_per_expert):
        each = zip(x.split(tokens_per_expert.tolist()), self.gate_proj, self.up_proj, self.down_proj)
        return torch.cat([(F.{activation}(x @ gate.T) * (x @ up.T)) @ down.T for x, gate, up, down in each])

class Moe(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate, self.experts = nn.Linear(16, 4, False), Experts()

    def forward(self, states):
        x = states.flatten(0, 1)
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        order = chosen.flatten().argsort()
        y = self.experts(x[order // 2], torch.histc(chosen.flatten(), bins=4, min=0, max=3))
        return torch.zeros_like(x).index_add(0, order // 2, y * weights.flatten()[order, None]).view_as(states)
"""
    shapes = ROUTER | {f"layers.0.mlp.experts.{name}": (EXPERTS, *shape) for name, shape in SHAPES.items()}
    folder = repository(code_with(after="self.mlp = Moe(config)") + moe, shapes, CONFIG | ROUTED)
    assert verified(folder, claim="swiglu")[0] == status


@pytest.mark.parametrize(("layers", "is_reported"), [(1, False), (2, True)])
def test_experts_that_no_usual_key_counts_are_no_missing_dense_ffn(repository, layers, is_reported):
    report = check_model(repository({}, MIXTURE, CONFIG | {"num_hidden_layers": layers}))
    assert any(finding.code == "FFN220" for finding in report.findings) == is_reported


CALL = "self.experts[number](x[tokens])"
RESULT = "self.down_proj(self.act(g) * self.up_proj(x))"
CONVENTIONS = {
    "list": {"total.view_as(states)": "[total.view_as(states), 0]"},
    "flat tokens": {"x = states.flatten(0, 1)": "count, width = states.shape; x = states"},
    "more arguments": {"(self, states)": "(self, states, layer_idx, output_router_logits)"},
    "experts with a bias to add": {CALL: f"{CALL}[0]", RESULT: f"{RESULT}, None"},
    "experts that weight": {
        f"weights[tokens, ranks, None] * {CALL}": "self.experts[number](x[tokens], weights[tokens, ranks, None])",
        "(self, x)": "(self, x, routing_weights)",
        RESULT: f"routing_weights * {RESULT}",
    },
    "logits first": {"total.view_as(states)": "weights, total.view_as(states)"},
    "an unknown argument": {"(self, states)": "(self, states, token_types)"},
    "experts called by keyword": {"(x[tokens])": "(x=x[tokens], scope=None)", "(self, x)": "(self, x, scope)"},
    "experts with a loss": {CALL: f"{CALL}[0]", RESULT: f"{RESULT}, g.sum()"},
    "two inputs": {
        "(self, states):": "(self, router_input, hidden_states):\n        states = hidden_states",
        "(self, x)": "(self, unused, x)",
        "(x[tokens])": "(router_input.flatten(0, 1)[tokens], x[tokens])",
    },
    "a call for each token": {
        f"total[tokens] += weights[tokens, ranks, None] * {CALL}": (
            "for t, rank in zip(tokens, ranks): total[t] += weights[t, rank] * self.experts[number](x[t])"
        )
    },
    "each on its own device": {"(x[tokens])": "(x[tokens].to(self.experts[number].up_proj.weight.device))"},
    "sum on a GPU": {"zeros_like(x)": "zeros(x.shape, dtype=torch.bfloat16, device='cuda')"},
}


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_ways_to_call_a_mixture_and_its_experts(repository, convention):
    code = code_with(after="self.mlp = Moe(config)") + MOE
    for old, new in CONVENTIONS[convention].items():
        assert old in code
        code = code.replace(old, new)
    assert verified(repository(code, MIXTURE, CONFIG | ROUTED), device="cpu") == ("verified", "")


@pytest.mark.parametrize(("count", "status"), [(1, "verified"), (4, "unconfirmed")])
def test_a_lone_expert_needs_no_router(repository, count, status):
    lone = f"self.mlp = nn.Module(); self.mlp.experts = nn.ModuleList([MLP(config, F.silu) for _ in range({count})])"
    shapes = {name: shape for name, shape in MIXTURE.items() if ".experts.0." in name}
    folder = repository(code_with(after=lone), shapes, CONFIG | {"num_experts": count})
    assert verified(folder)[0] == status
    assert bool(check_model(folder).findings) == (count > 1)


@pytest.mark.parametrize(("bend", "status"), [("Tanh", "verified"), ("Softsign", "mismatch")])
def test_llama_moes_router_is_an_mlp(repository, bend, status):
    gate = f"""self.gate = nn.Module()
        self.gate.gate_network = nn.Sequential(nn.Linear(16, 4, False), nn.{bend}(), nn.Linear(4, 4, False))
        self.gate.weight_noise = nn.Linear(16, 4, False)
        self.gate.weight_noise.weight.data = torch.zeros(4, 16)"""
    moe = MOE.replace("self.gate = nn.Linear(16, 4, False)", gate)
    choosing = "self.gate.gate_network(x).topk(2); weights = 4 * weights.softmax(-1)"
    moe = moe.replace("self.gate(x).softmax(-1).topk(2)", choosing)
    router = {
        "gate_network.0": (EXPERTS, HIDDEN),
        "gate_network.2": (EXPERTS, EXPERTS),
        "weight_noise": (EXPERTS, HIDDEN),
    }
    shapes = {name: shape for name, shape in MIXTURE.items() if name not in ROUTER}
    shapes |= {f"layers.0.mlp.gate.{name}.weight": shape for name, shape in router.items()}
    config = CONFIG | {"model_type": "llama_moe", "num_experts": EXPERTS, "num_selects": 2, "score_scale_factor": 4.0}
    assert verified(repository(code_with(after="self.mlp = Moe(config)") + moe, shapes, config))[0] == status


def test_an_expert_that_reads_two_inputs_is_unconfirmed(repository):
    code = (code_with(after="self.mlp = Moe(config)") + MOE).replace("(self, x)", "(self, x, hidden_states)")
    code = code.replace("up_proj(x)", "up_proj(hidden_states)").replace(
        "(x[tokens])", "(x[tokens], x[tokens].flip(-1))"
    )
    status, reason = verified(repository(code, MIXTURE, CONFIG | ROUTED), claim="swiglu")
    assert (status, "more than one input" in reason) == ("unconfirmed", True)


STACK = """
class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        for name, matrix in matrices().items():
            self.register_parameter(name, nn.Parameter(torch.empty(4, *matrix.weight.shape)))

    def each(self, copies):
        return (F.silu(copies @ self.gate_proj.mT) * (copies @ self.up_proj.mT)) @ self.down_proj.mT

    def forward(self, {parameters}):
        return {result}

class Moe(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate, self.experts = nn.Linear(16, 4, False), Stack()

    def forward(self, states):
        x = states.flatten(0, 1)
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        dense = torch.zeros(len(x), 4).scatter(1, chosen, weights)
        return self.experts({arguments}).view_as(states)
"""
DENSELY = "torch.einsum('eth,te->th', self.each(x), scores.view(len(x), 4))"
SPARSELY = "(self.each(x).transpose(0, 1)[torch.arange(len(x))[:, None], ids] * top_weights[..., None]).sum(1)"


@pytest.mark.parametrize(
    "call",
    [
        {"parameters": "x, top_weights, ids", "arguments": "x, weights, chosen", "result": SPARSELY},
        {"parameters": "x, ids=None, scores=None", "arguments": "x, scores=dense, ids=chosen", "result": DENSELY},
        {"parameters": "x, scores", "arguments": "x, dense", "result": DENSELY},
    ],
    ids=["weights first", "by keyword", "only a weight for every expert"],
)
def test_ways_to_tell_a_stack_what_its_router_chose(repository, call):
    shapes = ROUTER | {f"layers.0.mlp.experts.{name}": (EXPERTS, *shape) for name, shape in SHAPES.items()}
    folder = repository(code_with(after="self.mlp = Moe(config)") + STACK.format(**call), shapes, CONFIG | ROUTED)
    assert verified(folder, claim="swiglu") == ("verified", "")
    assert verified(folder, claim="reglu")[0] == "mismatch"


IN_ITS_LAYER = """
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

class Layer(Moe):
    def __init__(self, config):
        super().__init__(config)
        self.attention, self.feeding_norm, self.last_norm = Attention(), nn.RMSNorm(16), nn.RMSNorm(16)

    def forward(self, states, attention_mask):
        mixed, _, _ = self.attention(states, attention_mask)
        states = states + mixed
        x = self.feeding_norm(states)
        return {result}, None
"""


@pytest.mark.parametrize(
    ("result", "top_k", "status"),
    [
        ("states + super().forward(x)", 2, "verified"),
        ("states + self.last_norm(super().forward(x))", 2, "verified"),
        ("states + super().forward(x)", 3, "mismatch"),
        ("self.last_norm(x + super().forward(x))", 2, "unconfirmed"),
        ("self.last_norm(1.5 * x + super().forward(x))", 2, "unconfirmed"),
        ("states + super().forward(x) + self.last_norm(states)", 2, "unconfirmed"),
        ("states + super().forward(states)", 2, "unconfirmed"),
    ],
)
def test_a_mixture_that_its_layer_runs(repository, result, top_k, status):
    moe = MOE.replace("topk(2)", f"topk(int(torch.ones({top_k}).sum()))")
    shapes = {name.replace(".mlp", ""): shape for name, shape in MIXTURE.items()}
    folder = repository(code_with() + moe + IN_ITS_LAYER.format(result=result), shapes, CONFIG | ROUTED)
    assert verified(folder, claim="swiglu")[0] == status


def test_a_rule_that_was_only_inferred_gives_way_to_the_codes(repository):
    verification = verify_model(with_hidden_rule(repository, "sigmoid()"), trust_remote_code=True)
    router = verification.blocks[0]
    assert (verification.status, router.part, router.origin) == ("verified", "router", "identified")
    assert router.form.startswith("sigmoid")
    assert any("show infers (softmax, top 2) is wrong" in note for note in router.notes)


def test_a_refuted_rule_is_named_though_no_other_is_found(repository):
    verification = verify_model(with_hidden_rule(repository, "sigmoid().square()"), trust_remote_code=True)
    router = verification.blocks[0]
    assert (verification.status, router.part, router.status) == ("unconfirmed", "router", "unconfirmed")
    assert "the code does not follow the rule that show infers (softmax, top 2)" in router.notes


def with_hidden_rule(repository, scores):
    """The count is computed with tensors, so that the rule is not read from this code."""
    moe = MOE.replace("softmax(-1).topk(2)", f"{scores}.topk(int(torch.ones(2).sum()))")
    return repository(code_with(after="self.mlp = Moe(config)") + moe, MIXTURE, CONFIG | ROUTED)


def test_every_output_says_that_a_guess_was_wrong(repository, cli):
    folder, wrong = with_hidden_rule(repository, "sigmoid()"), "show infers (softmax, top 2) is wrong"
    assert wrong in verify_model(folder, trust_remote_code=True).summary
    assert wrong in " ".join(cli("verify", folder, "--trust-remote-code").out.split())
    assert wrong in cli("verify", folder, "--trust-remote-code", "--json").json["corrections"][0]


def test_a_refuted_guess_is_neither_exported_nor_held_against_an_engine(repository, tmp_path):
    folder, vectors = with_hidden_rule(repository, "sigmoid().square()"), tmp_path / "vectors.safetensors"
    verification = verify_model(folder, trust_remote_code=True, export=vectors)
    assert (verification.status, verification.exported, vectors.exists()) == ("unconfirmed", (), False)
    assert verify_model(folder, trust_remote_code=True, against=lambda _, x: x).status == "unconfirmed"


def test_experts_that_could_not_be_built_are_unconfirmed_for_that_reason(repository):
    code = code_with(after="self.mlp = Moe(config)") + MOE.replace("for _ in range(4))", "for _ in config.dropped)")
    status, reason = verified(repository(code, MIXTURE, CONFIG | ROUTED))
    assert (status, "dropped" in reason) == ("unconfirmed", True)


@pytest.mark.parametrize(
    ("use", "status"),
    [("0", "verified"), ("1 + step", "unconfirmed"), ("step == 0", "unconfirmed"), ("[1, 2][step]", "unconfirmed")],
)
def test_a_mixture_whose_round_picks_its_router(repository, use, status):
    moe = MOE.replace("states):", "states, step):").replace("self.gate(x)", "self.gate[step](x)")
    moe = moe.replace("nn.Linear(16, 4, False)", "nn.ModuleList([nn.Linear(16, 4, False)])")
    code = code_with(after="self.mlp = Moe(config)") + moe.replace("x = states", f"self.noted = {use}; x = states")
    shapes = {name.replace(".gate.", ".gate.0."): shape for name, shape in MIXTURE.items()}
    verification = verify_model(repository(code, shapes, CONFIG | ROUTED), trust_remote_code=True)
    assert verification.status == status
    assert any("one round" in note for note in verification.notes)


def test_one_router_does_not_confirm_the_others_of_its_list(repository):
    moe = MOE.replace("states):", "states, step):").replace("self.gate(x)", "self.gate[step](x)")
    moe = moe.replace("nn.Linear(16, 4, False)", "nn.ModuleList(nn.Linear(16, 4, False) for _ in range(2))")
    shapes = {name.replace(".gate.", f".gate.{step}."): shape for name, shape in MIXTURE.items() for step in (0, 1)}
    code = code_with(after="self.mlp = Moe(config)") + moe
    assert verified(repository(code, shapes, CONFIG | ROUTED))[0] == "unconfirmed"


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("", "", "verified"),
        ("return base_states", "return 2 * base_states", "unconfirmed"),
        ("+ total", "+ (1 + base_states) * total", "unconfirmed"),
        ("x = states", "x = (states + base_states)", "unconfirmed"),
        ("gate(router_states", "gate((router_states + base_states)", "unconfirmed"),
    ],
)
def test_a_mixture_may_add_a_further_tensor_but_do_nothing_else_with_it(repository, old, new, status):
    moe = MOE.replace("states):", "states, base_states, router_hidden_states):")
    moe = moe.replace("gate(x)", "gate(router_states.flatten(0, 1))").replace(
        "return total", "return base_states + total"
    )
    moe = moe.replace(old, new).replace("router_states", "router_hidden_states")
    folder = repository(code_with(after="self.mlp = Moe(config)") + moe, MIXTURE, CONFIG | ROUTED)
    verification = verify_model(folder, trust_remote_code=True)
    assert verification.status == status
    assert any("adds a tensor" in note for note in verification.notes) == (status == "verified")


def test_a_further_tensor_that_the_mixture_ignores_is_no_obstacle(repository):
    code = code_with(after="self.mlp = Moe(config)") + MOE.replace("states):", "states, residual):")
    verification = verify_model(repository(code, MIXTURE, CONFIG | ROUTED), trust_remote_code=True)
    assert verification.status == "verified"
    assert not any("adds a tensor" in note for note in verification.notes)


def test_a_tensor_that_is_added_must_not_reach_the_experts_too(repository):
    moe = MOE.replace("states):", "states, residual):").replace("return total", "return residual + total")
    moe = moe.replace("(x[tokens])", "(x[tokens], residual.flatten(0, 1)[tokens])")
    code = code_with(after="self.mlp = Moe(config)").replace("(self, x):", "(self, x, more=0):")
    code = code.replace("self.gate_proj(x)", "self.gate_proj(x + more)") + moe
    status, reason = verified(repository(code, MIXTURE, CONFIG | ROUTED))
    assert (status, "does more with residual" in reason) == ("unconfirmed", True)
