"""Routers that depart from the usual rule: what the reader makes of them, and whether their code then agrees."""

import pytest
import torch
from safetensors.torch import load, save_file

from ffn_inspect import check_model, inspect_model, verify_model
from fixtures.own_source import build, source

EXPERT = """
class Expert(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.a, self.b = nn.Linear(c.size, c.wide), nn.Linear(c.wide, c.size)
    def forward(self, x):
        return self.b(F.relu(self.a(x)))

class OwnNorm(nn.Module):
    def __init__(self, size, offset=0):
        super().__init__()
        self.weight, self.offset = nn.Parameter(torch.ones(size)), offset
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3) * (self.offset + self.weight)
"""
EXPERTS = "self.experts = nn.ModuleList([Expert(c) for _ in range(6)])"
GATE = "self.gate = nn.Linear(c.size, 6, bias=False)"
TOP_2 = "weights, chosen = logits.softmax(-1).topk(2)"
BY_SLOT = """
y = torch.zeros_like(x)
for n, expert in enumerate(self.experts):
    token, slot = torch.where(chosen == n)
    y.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
"""
BY_EXPERT = "\ny = sum(weights[:, n, None] * expert(x) for n, expert in enumerate(self.experts))\n"


def mixture(folder, router, forward, experts=EXPERTS, **config):
    forward = f"shape = x.shape\nx = x.reshape(-1, shape[-1])\n{forward}return y.view(shape)"
    model = build(folder, source(f"{experts}\n{router}", forward, EXPERT), size=16, depth=1, **config)
    tensors = {name: tensor + 0.1 * torch.randn(tensor.shape) for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    return inspect_model(folder).mixtures[0]


def verified_rule(folder):
    verification = verify_model(folder, trust_remote_code=True)
    assert verification.status == "verified", [(verdict.part, verdict.reason) for verdict in verification.blocks]
    return next(verdict for verdict in verification.blocks if verdict.part == "router")


MLP = "self.gate = nn.Sequential(nn.Linear(c.size, 32), nn.{}, nn.Dropout(), nn.Linear(32, 6))"
COSINE = """self.down = nn.Linear(c.size, 8)
self.keys, self.heat = nn.Parameter(torch.randn(8, 6)), nn.Parameter(torch.full([1], 2.0))"""
READ = {
    "temperature": (GATE, "logits = self.gate(x) / 4", TOP_2, "logits × 0.25, softmax, top 2"),
    "cap": (GATE, "logits = 2 * (self.gate(x) / 2).tanh()", TOP_2, "logits capped at 2, softmax, top 2"),
    "mlp": (
        MLP.format("ReLU()"),
        "logits = self.gate(x)",
        TOP_2,
        "logits by an MLP (linear → relu → linear), softmax, top 2",
    ),
    "norms": (
        f"{GATE}; self.before, self.after = OwnNorm(c.size), nn.LayerNorm(6, 1e-3)",
        "logits = self.after(self.gate(self.before(x)))",
        TOP_2,
        "logits by RMSNorm → linear → LayerNorm, softmax, top 2",
    ),
    "cosine": (
        COSINE,
        "logits = F.normalize(self.down(x), dim=1) @ F.normalize(self.keys, dim=0) * self.heat.clamp(max=1.5).exp()",
        TOP_2,
        "logits by an MLP (linear → L2 norm → linear with unit rows → × exp of a stored value), softmax, top 2",
    ),
    "stored bias and temperature": (
        f"{GATE}; self.register_buffer('expert_bias', torch.zeros(6)); self.heat = nn.Parameter(torch.ones(1))",
        "logits = (self.gate(x) + self.expert_bias) / self.heat",
        TOP_2,
        "logits by linear → + a stored bias → ÷ a stored temperature, softmax, top 2",
    ),
    "noise in training": (
        f"{GATE}; self.noise = nn.Linear(c.size, 6); self.register_buffer('load', torch.zeros(6))",
        "logits = self.gate(x)\nif self.training:\n    logits += self.noise(x) * torch.randn_like(logits)",
        TOP_2,
        "softmax, top 2",
    ),
    "second softmax": (
        GATE,
        "logits = self.gate(x)",
        f"{TOP_2}\nweights = weights.softmax(-1)",
        "softmax, top 2, a softmax of the winners' scores",
    ),
    "relu": (
        GATE,
        "logits = self.gate(x)",
        "weights, chosen = logits.relu().topk(2)\nweights = weights / (weights.sum(-1, keepdim=True) + 1e-3)",
        "relu, top 2, renormalised, with 0.001 added to the divisor",
    ),
    "logits as weights": (
        GATE,
        "logits = self.gate(x)",
        "weights, chosen = logits.topk(3)\nweights = F.normalize(weights, dim=-1)",
        "the logits as scores, top 3, divided by their L2 norm",
    ),
}


@pytest.mark.parametrize("name", READ)
def test_a_rule_that_is_read_is_the_one_that_runs(tmp_path, name):
    router, logits, choosing, expected = READ[name]
    read = mixture(tmp_path, router, f"{logits}\n{choosing}{BY_SLOT}")
    assert (read.basis, read.routing.text) == ("code", expected)
    assert [(ffn.role, ffn.basis) for ffn in inspect_model(tmp_path).layer_ffns] == [("routed_experts", "code")]
    assert not check_model(tmp_path).findings
    assert verified_rule(tmp_path).origin == "detected"


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("temperature", "/ 4", "/ -4"),
        ("temperature", "/ 4", "/ x.abs().max()"),
        ("cap", ".tanh()", ".tanh().mul(2).tanh()"),
        ("mlp", "ReLU()", "ELU()"),
        ("mlp", "self.gate(x)", "self.gate(x * 2)"),
        ("mlp", "self.gate(x)", "self.gate(x.flip(-1))"),
        ("norms", "OwnNorm(c.size)", "OwnNorm(c.size, 1)"),
        ("norms", "6, 1e-3", "6, 1e-5"),
        ("cosine", "dim=0", "dim=1"),
        ("cosine", "dim=1", "dim=0"),
        ("cosine", "dim=0)", "dim=0).abs()"),
        ("cosine", "dim=0", "p=1, dim=0"),
        ("cosine", ".exp()", ".sigmoid()"),
        ("stored bias and temperature", "+ self", "- self"),
        ("noise in training", "self.training", "x.sum() > 0"),
        ("second softmax", "weights.softmax", "(2 * weights).softmax"),
        ("second softmax", "weights.softmax(-1)", "weights.softmax(0)"),
        ("logits as weights", "dim=-1", "p=1, dim=-1"),
    ],
)
def test_a_near_miss_is_not_read(tmp_path, name, old, new):
    router, logits, choosing, _ = (text.replace(old, new) for text in READ[name])
    assert (router, logits, choosing) != READ[name][:3]
    assert mixture(tmp_path, router, f"{logits}\n{choosing}{BY_SLOT}").basis != "code"


TOP_P = """weights, chosen = self.gate(x).softmax(-1).sort(descending=True)
is_past = F.pad(weights.cumsum(-1) > 0.6, (1, 0))[:, :-1]
chosen = torch.where(is_past, -1, chosen)"""
SCORES = "scores = self.gate(x).sigmoid()\n"
GUESSED = {
    "all experts": (GATE, f"weights = self.gate(x).softmax(-1){BY_EXPERT}", "softmax, top 6"),
    "all by an mlp": (
        MLP.format("SiLU()"),
        f"weights = self.gate(x).softmax(-1){BY_EXPERT}",
        "logits by an MLP (linear → silu → linear), softmax, top 6",
    ),
    "top-p": (GATE, TOP_P + BY_SLOT, "softmax, top-p 0.6"),
    "threshold": (GATE, f"{SCORES}weights = scores * (scores > 0.55){BY_EXPERT}", "sigmoid, scores above 0.55"),
    "relu with a norm": (
        f"{GATE}; self.even = OwnNorm(6)",
        f"weights = self.even(self.gate(x).relu()){BY_EXPERT}",
        "relu, scores above 0, RMSNorm over all experts, with 0.001 added to the divisor",
    ),
    "bias under another name": (
        "self.chooser = nn.Linear(c.size, 6)",
        f"weights = self.chooser(x).softmax(-1){BY_EXPERT}",
        "softmax, top 6",
    ),
    "fixed expert": (
        GATE,
        f"""logits = self.gate(x)
usual, fixed = logits[:, :-1].softmax(-1).topk(2), logits[:, -1:].softmax(-1).topk(1)
weights, chosen = torch.cat([usual[0], fixed[0]], 1), torch.cat([usual[1], fixed[1] + 5], 1){BY_SLOT}""",
        "softmax, top 3, among them always the last 1 expert, scored apart",
    ),
    "null experts": (
        GATE.replace("6", "8"),
        f"logits = self.gate(x)\n{TOP_2}{BY_SLOT}",
        "softmax, top 2, among them 2 skips returning nothing",
    ),
    "copy expert": (
        GATE.replace("6", "7"),
        f"logits = self.gate(x)\n{TOP_2}{BY_SLOT}y += (weights * (chosen == 6)).sum(-1, keepdim=True) * x\n",
        "softmax, top 2, among them 1 zero expert returning the input",
    ),
}


@pytest.mark.parametrize("name", GUESSED)
def test_a_rule_that_is_guessed_from_the_source_is_confirmed(tmp_path, name):
    router, forward, expected = GUESSED[name]
    guessed = mixture(tmp_path, router, forward)
    assert (guessed.basis, guessed.routing.text) == ("inferred", expected)
    assert not check_model(tmp_path).findings
    assert verified_rule(tmp_path).origin == "detected"


@pytest.mark.parametrize(
    ("forward", "field", "expected"),
    [
        (TOP_P.replace("0.6", "self.limit") + BY_SLOT, "top_p", 0.25),
        (f"{SCORES}weights = scores * (scores > self.limit){BY_EXPERT}", "threshold", 0.25),
        (f"logits = self.gate(x) / self.limit\n{TOP_2}{BY_SLOT}", "logit_scale", 4),
        (f"logits = (self.gate(x) / self.limit).tanh() * self.limit\n{TOP_2}{BY_SLOT}", "logit_cap", 0.25),
        (f"weights = F.rms_norm(self.gate(x).relu(), [6], None, self.limit){BY_EXPERT}", "guard", 0.25),
    ],
)
def test_a_constant_from_the_config_reaches_json(tmp_path, cli, forward, field, expected):
    mixture(tmp_path, f"{GATE}; self.limit = c.limit", forward, limit=0.25)
    assert cli("show", tmp_path, "--json").json["routers"][0][field] == expected


IDENTIFIED = {
    "top-p a little higher": (TOP_P.replace("> 0.6", "> 0.6 + 0 * x.sum() + 0.01") + BY_SLOT, "softmax, top-p 0.61"),
    "threshold that spares the best": (
        f"{SCORES}weights = scores * ((scores > 0.7) | (scores == scores.amax(-1, keepdim=True))){BY_EXPERT}",
        "sigmoid, scores above 0.7, at least 1",
    ),
    "temperature": (
        f"logits = self.gate(x) / torch.tensor(0.4)\n{TOP_2}{BY_SLOT}",
        "logits × 2.5, softmax, top 2",
    ),
    "average": (
        f"chosen = self.gate(x).argsort(-1)[:, -2:]\nweights = torch.full_like(x[:, :2], 0.5){BY_SLOT}",
        "softmax, top 2, weights of 1, × 0.5",
    ),
    "last expert apart": (
        f"logits = self.gate(x)[:, :5]\n{TOP_2}{BY_SLOT}y += self.experts[5](x)\n",
        "softmax, top 3, among them always the last 1 expert, scored apart",
    ),
}


@pytest.mark.parametrize("name", IDENTIFIED)
def test_a_rule_is_identified_from_what_the_code_does(tmp_path, name):
    forward, expected = IDENTIFIED[name]
    assert mixture(tmp_path, GATE, forward).basis != "code"
    verdict = verified_rule(tmp_path)
    assert (verdict.origin, verdict.form) == ("identified", expected)


ATTENTION = "self.gate = nn.ModuleDict({name: nn.Linear(c.size, 6, bias=False) for name in 'qkv'})"
BY_ATTENTION = f"""q, k, v = (self.gate[name](x) for name in 'qkv')
logits = ((q[:, :, None] * k[:, None]).softmax(-1) * v[:, None]).sum(-1)
{TOP_2}{BY_SLOT}"""
CONSTANT = f"{ATTENTION}; self.constant = nn.Parameter(torch.randn(c.size))"
SHARED = f"{ATTENTION}; self.shared_experts = Expert(c)"
WITHOUT_A_RULE = {
    "shifted scores": (GATE, f"{SCORES}weights = (scores - 0.55) * (scores > 0.55){BY_EXPERT}", "does not follow"),
    "above the mean": (GATE, f"{SCORES}weights = scores * (scores > scores.mean(-1, keepdim=True)){BY_EXPERT}", ""),
    "clamped": (GATE, f"{TOP_P}\nweights = weights.square().clamp(max=0.2){BY_SLOT}", ""),
    "attention": (ATTENTION, BY_ATTENTION, "mlp.gate.k.weight"),
    "doubled input": (ATTENTION, BY_ATTENTION.replace("expert(x[token])", "expert(2 * x[token])"), "input by 2"),
    "constant expert": (
        CONSTANT,
        f"{BY_ATTENTION}y = y + q[:, :1].tanh() * x + k[:, :1].tanh() * self.constant\n",
        "stored vectors",
    ),
    "weighed shared expert": (
        SHARED,
        f"{BY_ATTENTION}y = y + q[:, :1].sigmoid() * self.shared_experts(x)\n",
        "the shared experts' weights",
    ),
}


def has_verified_sum(verification):
    return any(verdict.part == "routed_sum" and verdict.status == "verified" for verdict in verification.blocks)


@pytest.mark.parametrize("name", WITHOUT_A_RULE)
def test_without_a_rule_the_sum_is_verified_and_the_router_is_unconfirmed(tmp_path, name):
    router, forward, note = WITHOUT_A_RULE[name]
    mixture(tmp_path, router, forward)
    verification = verify_model(tmp_path, trust_remote_code=True)
    router_verdict, *others = verification.blocks
    assert (verification.status, router_verdict.part, router_verdict.status) == ("unconfirmed", "router", "unconfirmed")
    assert {verdict.status for verdict in others} == {"verified"}
    assert has_verified_sum(verification)
    assert note in " ".join(note for verdict in verification.blocks for note in verdict.notes)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("expert(x[token])", "expert(x[token]).tanh()"),
        ("expert(x[token])", "expert(x[token]) * self.constant"),
        ("expert(x[token])", "expert(x[token] + self.constant)"),
        ("expert(x[token])", "expert(x[token].flip(-1))"),
        ("expert(x[token])", "expert(x[token] * weights[token, slot, None])"),
        ("y = torch.zeros_like(x)", "y = x.tanh()"),
        ("y = torch.zeros_like(x)", "y = x * self.constant"),
        ("logits = (", "logits = torch.randn_like(q) + ("),
    ],
)
def test_without_a_rule_anything_but_a_weighted_sum_is_unconfirmed(tmp_path, old, new):
    mixture(tmp_path, CONSTANT, BY_ATTENTION.replace(old, new))
    verification = verify_model(tmp_path, trust_remote_code=True)
    assert (verification.status, has_verified_sum(verification)) == ("unconfirmed", False)


def test_without_a_rule_a_wrong_claim_or_a_leftover_tensor_does_not_pass(tmp_path):
    mixture(tmp_path, ATTENTION, BY_ATTENTION)
    assert not has_verified_sum(verify_model(tmp_path, trust_remote_code=True, claim="plain:gelu"))
    file = tmp_path / "model.safetensors"
    tensors = load(file.read_bytes())
    name = next(name for name in tensors if name.endswith("gate.q.weight"))
    save_file(tensors | {name.replace("gate.q", "gate.r"): tensors[name].clone()}, file)
    assert not has_verified_sum(verify_model(tmp_path, trust_remote_code=True))


def test_without_a_rule_nothing_is_exported(tmp_path):
    mixture(tmp_path, *WITHOUT_A_RULE["shifted scores"][:2])
    verification = verify_model(tmp_path, trust_remote_code=True, export=tmp_path / "vectors.safetensors")
    assert (verification.status, verification.exported) == ("unconfirmed", ())


STACKS = f"""{GATE}
self.up, self.down = nn.Parameter(torch.randn(6, c.wide, c.size)), nn.Parameter(torch.randn(6, c.size, c.wide))"""
AT_ONCE = """
h = F.silu(torch.matmul(x, self.up.transpose(1, 2)))
y = (torch.matmul(h, self.down.transpose(1, 2)) * weights.T[..., None]).sum(0)
"""


@pytest.mark.parametrize(
    ("weights", "claim", "status"),
    [
        ("self.gate(x).relu()", None, "verified"),
        ("(self.gate(x) / torch.tensor(2.0)).softmax(-1)", None, "verified"),
        ("self.gate(x).relu()", "plain:gelu", "mismatch"),
        ("self.gate(x).relu().clamp(max=1)", None, "unconfirmed"),
    ],
)
def test_experts_that_run_only_all_at_once(tmp_path, weights, claim, status):
    mixture(tmp_path, STACKS, f"weights = {weights}{AT_ONCE}", experts="")
    assert verify_model(tmp_path, trust_remote_code=True, claim=claim).status == status


def test_a_tensor_that_may_decide_a_branch_is_not_taken_for_unused(tmp_path):
    mixing = BY_SLOT.replace("    token,", "    if self.muted[n] > 9:\n        continue\n    token,")
    router = f"{GATE}; self.register_buffer('muted', torch.zeros(6))"
    mixture(tmp_path, router, f"logits = self.gate(x)\n{TOP_2}{mixing}")
    assert [item.name for item in inspect_model(tmp_path).layer_ffns[0].unexplained] == ["mlp.muted"]


LOGITS = "logits = self.gate(x)\n"
WEIGHED = "expert(x[token]) * weights[token, slot, None]"
USUAL = f"{LOGITS}{TOP_2}{BY_SLOT}"
OTHER_MIXTURES = {
    "softmax over tokens": ("logits.softmax(-1)", "logits.t().softmax(-1).t()"),
    "softmax in each group": ("logits.softmax(-1)", "(logits.view(-1, 2, 3) / 2).softmax(-1).view(-1, 6)"),
    "softmax along a sequence": ("logits.softmax(-1)", "logits.view(shape[0], shape[1], 6).softmax(1).view(-1, 6)"),
    "best of each group": (
        ".topk(2)",
        ".view(len(x), 2, -1).topk(1)\nweights, chosen = weights[..., 0], chosen[..., 0]",
    ),
    "norm of each head": ("gate(x)", "gate(F.normalize(x.view(-1, 4, 4), dim=-1).view(-1, 16))"),
    "floor that is a tensor": ("(2)", "(2)\nweights = weights / weights.sum(-1, True).clamp(min=torch.tensor(0.9))"),
    "choice by another top k": ("(2)", "(2)\nchosen = (-logits).topk(2)[1]"),
    "choice overwritten": ("(2)", "(2)\nchosen[:, 1] = 0"),
    "capacity": ("    y.index", "    token, slot = token[:4], slot[:4]\n    y.index"),
    "scaled input": (LOGITS, f"x = 2 * x\n{LOGITS}"),
    "normed input": (LOGITS, f"x = F.normalize(x, dim=-1)\n{LOGITS}"),
    "residual around each expert": ("expert(x[token])", "(x[token] + expert(x[token]))"),
    "norm after each expert": ("expert(x[token])", "F.normalize(expert(x[token]), dim=-1)"),
    "an expert that also serves all": ("y = torch.zeros_like(x)", "y = self.experts[0](x)"),
    "assigned and not added": (f"y.index_add_(0, token, {WEIGHED})", f"y[token] = {WEIGHED}"),
}


@pytest.mark.parametrize("name", OTHER_MIXTURES)
def test_a_mixture_that_only_looks_like_the_usual_one_is_not_read(tmp_path, name):
    old, new = OTHER_MIXTURES[name]
    assert old in USUAL
    assert mixture(tmp_path, GATE, USUAL.replace(old, new)).basis != "code"


@pytest.mark.parametrize(
    ("choosing", "expected"),
    [
        (f"{TOP_2}\nweights = weights / 4", "softmax, top 2, × 0.25"),
        ("chosen = logits.topk(2)[1]\nweights = logits.gather(1, chosen).sigmoid()", "sigmoid, top 2"),
        (
            "chosen = (logits + self.nudge).topk(2)[1]\nweights = logits.gather(1, chosen).softmax(-1)",
            "softmax, top 2 with selection bias on the logits, renormalised",
        ),
        (
            "scores = logits.sigmoid()\nchosen = (self.nudge + scores).topk(2)[1]\nweights = scores.gather(1, chosen)",
            "sigmoid, top 2 with selection bias",
        ),
    ],
)
def test_other_spellings_of_a_rule(tmp_path, choosing, expected):
    read = mixture(tmp_path, f"{GATE}; self.nudge = nn.Parameter(torch.randn(6))", f"{LOGITS}{choosing}{BY_SLOT}")
    assert (read.basis, read.routing.text) == ("code", expected)
    assert verified_rule(tmp_path).origin == "detected"


def test_outputs_may_be_assigned_for_each_slot_and_then_added(tmp_path):
    by_slot = """
y = 0
for slot in range(2):
    part = torch.zeros_like(x)
    for n, expert in enumerate(self.experts):
        token = chosen[:, slot] == n
        part[token] = expert(x[token]) * weights[token, slot, None]
    y = y + part
"""
    assert mixture(tmp_path, GATE, f"{LOGITS}{TOP_2}{by_slot}").basis == "code"
    assert verified_rule(tmp_path).origin == "detected"


def test_a_router_and_its_noise_are_no_ffn(tmp_path):
    router = "self.w_gate, self.w_noise = (nn.Parameter(torch.randn(c.size, 6)) for _ in range(2))"
    assert mixture(tmp_path, router, f"logits = x @ self.w_gate\n{TOP_2}{BY_SLOT}").basis == "code"
    assert [ffn.role for ffn in inspect_model(tmp_path).layer_ffns] == ["routed_experts"]
    assert verified_rule(tmp_path).origin == "detected"


def test_a_tensor_that_is_compared_is_not_taken_for_unused(tmp_path):
    leaving = "if x.abs().mean() > self.limit * 2:\n    return x.view(shape)\n"
    mixture(tmp_path, f"{GATE}; self.limit = nn.Parameter(torch.ones(1))", leaving + USUAL)
    assert [item.name for item in inspect_model(tmp_path).layer_ffns[0].unexplained] == ["mlp.limit"]


BY_SEQUENCE = "self.gate(x.view(shape).mean(1)).repeat_interleave(shape[1], 0)"
EXPERTS_CHOOSE = """weights, tokens = self.gate(x).softmax(-1).t().topk(min(4, len(x)))
y = torch.zeros_like(x)
for n, expert in enumerate(self.experts):
    y.index_add_(0, tokens[n], expert(x[tokens[n]]) * weights[n, :, None])
"""


@pytest.mark.parametrize(
    ("router", "forward", "experts"),
    [
        (GATE, USUAL.replace("self.gate(x)", BY_SEQUENCE), EXPERTS),
        (STACKS, f"weights = {BY_SEQUENCE}.softmax(-1){AT_ONCE}", ""),
        (GATE, EXPERTS_CHOOSE, EXPERTS),
    ],
)
def test_a_rule_that_holds_only_for_a_lone_token_is_not_verified(tmp_path, router, forward, experts):
    mixture(tmp_path, router, forward, experts)
    verification = verify_model(tmp_path, trust_remote_code=True)
    router_verdict = next(verdict for verdict in verification.blocks if verdict.part == "router")
    assert (verification.status, router_verdict.status) == ("unconfirmed", "unconfirmed")


def test_experts_with_a_residual_are_no_mismatch(tmp_path):
    text = source(f"{EXPERTS}; {GATE}", f"{USUAL}return y", EXPERT.replace("return self.b(", "return x + self.b("))
    build(tmp_path, text.replace(LOGITS, f"x = x.flatten(0, 1); {LOGITS}"), size=16, depth=1)
    assert "adds each expert's input" in inspect_model(tmp_path).layer_ffns[0].doubts[0]
    assert verify_model(tmp_path, trust_remote_code=True).status == "unconfirmed"


@pytest.mark.parametrize("name", ["threshold", "top-p"])
@pytest.mark.parametrize("factor", [0.97, 1, 1.03])
def test_an_engine_with_a_slightly_other_limit_is_a_mismatch(tmp_path, name, factor):
    router, forward, expected = GUESSED[name]
    limit = expected.split()[-1]
    mixture(tmp_path / "model", router, forward)
    text = (tmp_path / "model" / "modeling.py").read_text().replace(f"> {limit}", f"> {limit} * {factor}")
    engine = build(tmp_path / "engine", text, size=16, depth=1).requires_grad_(False)
    engine.load_state_dict(load((tmp_path / "model" / "model.safetensors").read_bytes()))
    verification = verify_model(
        tmp_path / "model", trust_remote_code=True, against=lambda block, x: engine.get_submodule(block)(x)
    )
    assert verification.status == ("verified" if factor == 1 else "mismatch")


@pytest.mark.parametrize("clamp", ["clamp(-10, 10)", "clamp(min=-50, max=50)", "clamp_max(1e4)"])
def test_a_rule_without_the_codes_clamp_is_not_verified(tmp_path, clamp):
    shown = mixture(tmp_path, GATE, USUAL.replace("gate(x)", f"gate(x).{clamp}"))
    assert any("clamps the router's logits" in doubt for doubt in shown.doubts)
    verification = verify_model(tmp_path, trust_remote_code=True)
    statuses = {verdict.part: verdict.status for verdict in verification.blocks}
    assert (verification.status, statuses["router"]) == ("unconfirmed", "unconfirmed")
    assert statuses["routed_experts"] == "verified"
