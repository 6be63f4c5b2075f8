"""Routers, routed experts and the FFNs beside them, as the reader finds them in source."""

import json
import textwrap

import pytest
import torch
from safetensors.torch import save_file

from ffn_inspect import check_model, inspect_model
from ffn_inspect.activations.watch import ffns_in_memory
from ffn_inspect.compute.routing import route
from fixtures.own_source import TWO, build, source, write

EXPERTS = """
class Expert(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.a, self.b = nn.Linear(c.size, c.wide), nn.Linear(c.wide, c.size)
    def forward(self, x):
        return self.b(F.relu(self.a(x)))
"""
MIXTURE = "self.experts = nn.ModuleList([Expert(c) for _ in range(6)]); self.gate = nn.Linear(c.size, 6, bias=False)"
MIXING = """
y = torch.zeros_like(x)
for n, expert in enumerate(self.experts):
    token, slot = torch.where(chosen == n)
    y.index_add_(0, token, expert(x[token]) * weights[token, slot, None])
"""


@pytest.mark.parametrize(
    ("choosing", "result", "expected"),
    [
        ("weights, chosen = self.gate(x).softmax(-1).topk(2)", "y", "softmax, top 2"),
        ("top, chosen = self.gate(x).topk(3)\nweights = top.softmax(-1)", "y", "softmax, top 3, renormalised"),
        (
            "weights, chosen = self.gate(x).sigmoid().topk(2)\nweights /= weights.sum(-1, keepdim=True)",
            "y * 2.5",
            "sigmoid, top 2, renormalised, × 2.5",
        ),
        (
            "top, best = self.gate(x).softmax(-1).max(-1)\nweights, chosen = top[:, None], best[:, None]",
            "y",
            "softmax, top 1",
        ),
        ("weights, chosen = (self.gate(x) / 2).softmax(-1).topk(2)", "y", "logits × 0.5, softmax, top 2"),
        ("weights, chosen = self.gate(x).softmax(-1).topk(2)\nweights = weights.sqrt()", "y", None),
        ("weights, chosen = self.gate(x).softmax(-1).topk(2)", "y.tanh()", None),
        ("weights, chosen = self.gate(x + 0.1).softmax(-1).topk(2)", "y", None),
        ("weights, chosen = self.gate(F.normalize(x)).softmax(-1).topk(2)", "y", None),
        ("weights, chosen = self.gate(x).softmax(-1).topk(2)\nchosen = (chosen + 1) % 6", "y", None),
        ("weights, chosen = self.gate(x).softmax(-1).topk(2)\nchosen = chosen.flip(-1)", "y", None),
        ("weights, chosen = F.linear(x, F.normalize(self.gate.weight, dim=0)).softmax(-1).topk(2)", "y", None),
        ("top, best = self.gate(x).softmax(-1).topk(3)\nweights, chosen = top[:, 1:], best[:, 1:]", "y", None),
        ("top, chosen = self.gate(x).sigmoid().topk(2)\nweights = top / torch.norm(top, p=1)", "y", None),
        ("weights, _ = self.gate(x).softmax(-1).topk(2)\nchosen = x[:, :2].long()", "y", None),
    ],
)
def test_routers(tmp_path, choosing, result, expected):
    build(tmp_path, source(MIXTURE, f"{choosing}{MIXING}return {result}", EXPERTS))
    inspection = inspect_model(tmp_path)
    ffn = inspection.layer_ffns[0]
    assert any("the router's rule at modeling.py:" in doubt for doubt in ffn.mixture.doubts) == (expected is None)
    assert (ffn.basis, ffn.experts) == ("code", 6)
    assert (ffn.mixture.routing.text if ffn.mixture.basis == "code" else None) == expected


CHOOSING = "weights, chosen = self.gate(x).softmax(-1).topk(2)"


@pytest.mark.parametrize("factor", ["2", "weights[token, slot, None]"])
def test_experts_that_are_scaled_before_they_are_weighted(tmp_path, factor):
    mixing = MIXING.replace("expert(x[token])", f"({factor} * expert(x[token]))")
    build(tmp_path, source(MIXTURE, f"{CHOOSING}{mixing}return y", EXPERTS))
    assert inspect_model(tmp_path).layer_ffns[0].mixture.basis != "code"


@pytest.mark.parametrize(
    ("result", "basis"), [("y + self.shared(x)", "code"), ("y + self.shared(x) / 2", "inferred"), ("y", "inferred")]
)
def test_a_shared_expert_is_added_as_it_is(tmp_path, result, basis):
    build(tmp_path, source(f"{MIXTURE}; self.shared = Expert(c)", f"{CHOOSING}{MIXING}return {result}", EXPERTS))
    assert {ffn.basis for ffn in inspect_model(tmp_path).layer_ffns if not ffn.experts} == {basis}


def test_further_routers_are_not_paired_into_an_ffn(tmp_path):
    init = f"{MIXTURE}; self.audio, self.image = (nn.Linear(c.size, 6, bias=False) for _ in range(2))"
    choosing = CHOOSING.replace("self.gate(x)", "(self.gate(x) + self.audio(x) + self.image(x))")
    build(tmp_path, source(init, f"{choosing}{MIXING}return y", EXPERTS))
    assert {ffn.role for ffn in inspect_model(tmp_path).layer_ffns} == {"routed_experts"}


def test_an_ffn_within_a_mixture_is_a_shared_expert_whatever_its_name(tmp_path):
    text = source(f"{MIXTURE}; self.fixed = Expert(c)", f"{CHOOSING}{MIXING}return y + self.fixed(x)", EXPERTS)
    for make in (write, build):
        make(tmp_path, text)
        assert {ffn.role for ffn in inspect_model(tmp_path).layer_ffns} == {"routed_experts", "shared_experts"}


BESIDE = f"""{EXPERTS}
class Moe(nn.Module):
    def __init__(self, c):
        super().__init__()
        {MIXTURE}
    def forward(self, x):
        {CHOOSING}{textwrap.indent(MIXING, " " * 8)}
        return y
"""


@pytest.mark.parametrize(
    ("result", "role", "basis"),
    [
        ("x + self.moe(x) + self.mlp(x)", "shared_experts", "code"),
        ("self.moe(self.other(x)) + self.mlp(self.norm(x))", "dense", "code"),
        ("self.moe(self.norm(x + self.mlp(x)))", "dense", "code"),
        ("self.mlp(self.norm(x + self.moe(x)))", "dense", "code"),
        ("self.moe(x) + self.attend(x + self.mlp(x))", "dense", "code"),
        ("self.moe(x) + self.mlp(x) / 2", "dense", "inferred"),
        ("self.moe(x) * self.mlp(x)", "dense", "inferred"),
        ("self.moe(x.flip(0)) + self.mlp(x)", "dense", "inferred"),
        ("self.mlp(x)", "dense", "inferred"),
    ],
)
def test_the_role_of_an_ffn_beside_a_mixture_is_read_from_the_layer(tmp_path, result, role, basis):
    members = (
        "self.moe, self.mlp, self.attend = Moe(config), Ffn(config, 0), nn.Linear(8, 8)\n"
        "        self.norm, self.other = nn.LayerNorm(8), nn.LayerNorm(8)"
    )
    text = source(TWO, "return self.b(F.relu(self.a(x)))", BESIDE)
    text = text.replace("self.mlp = Ffn(config, layer_idx)", members)
    for make in (write, build):
        make(tmp_path, text.replace("return x + self.mlp(x)", f"return {result}"))
        beside = [(ffn.role, ffn.basis) for ffn in inspect_model(tmp_path).layer_ffns if ffn.module == "mlp"]
        assert beside == [(role, basis)] * 3


def test_an_ffn_that_reads_what_the_router_reads_is_shared(tmp_path):
    members = (
        "self.experts = nn.ModuleList([Ffn(config, 0) for _ in range(4)])\n"
        "        self.mlp, self.router = Ffn(config, 0), nn.Linear(8, 4, False)\n"
        "        self.norm, self.other = nn.LayerNorm(8), nn.LayerNorm(8)"
    )
    forward = (
        "x, looked_up = self.norm(x), torch.stack([expert(self.other(x)) for expert in self.experts], -2)\n"
        "        return self.mlp(x) + (looked_up * self.router(x).softmax(-1).unsqueeze(-1)).sum(-2)"
    )
    text = source(TWO, "return self.b(F.relu(self.a(x)))").replace("self.mlp = Ffn(config, layer_idx)", members)
    build(tmp_path, text.replace("return x + self.mlp(x)", forward))
    assert {ffn.role for ffn in inspect_model(tmp_path).layer_ffns if ffn.module == "mlp"} == {"shared_experts"}


ADAPTER = """
class Adapter(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.adapter_down, self.adapter_up = nn.Linear(c.size, 3, False), nn.Linear(3, c.size, False)
    def forward(self, x):
        return self.adapter_up(F.gelu(self.adapter_down(x)))
"""


def test_adapters_that_are_routed_experts_under_keys(tmp_path):
    init = """
    self.gate, self.adapter = nn.Linear(c.size, 6, bias=False), nn.Module()
    self.adapter.experts = nn.ModuleDict({f"expert_{n}": Adapter(c) for n in range(6)})
    """
    mixing = MIXING.replace("self.experts", "self.adapter.experts.values()")
    build(tmp_path, source(init, f"{CHOOSING}{mixing}return y", ADAPTER), hidden_act="silu")
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert (ffn.form.spec, ffn.experts, ffn.up.transposed) == ("plain:gelu", 6, False)
    assert ffn.up.weight.name.endswith("adapter_down.weight")


def test_an_adapter_is_not_read_backwards_as_an_ffn(tmp_path):
    init = f"{TWO}; self.adapter = Adapter(c)"
    build(tmp_path, source(init, "return self.adapter(self.b(F.relu(self.a(x))))", ADAPTER), hidden_act="silu")
    assert {ffn.module for ffn in inspect_model(tmp_path).layer_ffns} == {"mlp"}


def test_experts_that_need_no_router_do_not_lack_one(tmp_path):
    init = "self.experts = nn.ModuleList([Expert(c) for _ in range(2)])"
    build(tmp_path, source(init, "return torch.where(x > 0, self.experts[0](x), self.experts[1](x))", EXPERTS))
    assert not check_model(tmp_path).findings


def test_a_router_that_the_code_builds_is_missed_whatever_its_name(tmp_path):
    text = source(MIXTURE, f"{CHOOSING}{MIXING}return y", EXPERTS).replace("self.gate", "self.switch")
    tensors = build(tmp_path, text).state_dict()
    assert not check_model(tmp_path).findings
    save_file({name: tensors[name] for name in tensors if "switch" not in name}, tmp_path / "model.safetensors")
    assert [finding.code for finding in check_model(tmp_path).findings] == ["FFN224"]


def test_the_parts_of_a_mixture_are_known_by_their_use(tmp_path):
    init = """
    self.routed_experts = nn.ModuleList([Expert(c) for _ in range(6)])
    self.switch, self.nudge = nn.Linear(c.size, 6), nn.Parameter(torch.randn(6))
    self.fixed, self.valve = Expert(c), nn.Linear(c.size, 1, bias=False)
    """
    choosing = "s = self.switch(x).sigmoid()\nchosen = (s + self.nudge).topk(2)[1]\nweights = s.gather(1, chosen)"
    mixing = MIXING.replace("self.experts", "self.routed_experts")
    build(tmp_path, source(init, f"{choosing}{mixing}return y + self.valve(x).sigmoid() * self.fixed(x)", EXPERTS))
    mixture = inspect_model(tmp_path).mixtures[0]
    assert (mixture.basis, mixture.path, mixture.obstacle) == ("code", "layers.0.mlp", None)
    assert {role: weight.name.removeprefix("layers.0.mlp.") for role, weight in mixture.weights.items()} == {
        "router": "switch.weight",
        "router_bias": "switch.bias",
        "selection_bias": "nudge",
        "shared_gate": "valve.weight",
    }


def test_a_list_of_shared_experts_is_not_routed(tmp_path):
    init = f"{MIXTURE}; self.shared_experts = nn.ModuleList([Expert(c) for _ in range(2)])"
    result = "y + sum(expert(x) for expert in self.shared_experts)"
    build(tmp_path, source(init, f"{CHOOSING}{MIXING}return {result}", EXPERTS))
    assert inspect_model(tmp_path).mixtures[0].routing.text == "softmax, top 2"


@pytest.mark.parametrize("name", ["moe", "mlps", "layers"])
def test_experts_in_a_list_of_any_name(tmp_path, name):
    text = source(MIXTURE, f"{CHOOSING}{MIXING}return y", EXPERTS).replace("self.experts", f"self.{name}")
    for make in (write, build):
        model = make(tmp_path, text)
        inspection = inspect_model(tmp_path)
        found = [(ffn.role, ffn.experts, ffn.basis, ffn.mixture.routing.text) for ffn in inspection.layer_ffns]
        assert found == [("routed_experts", 6, "code", "softmax, top 2")] * 3
    down = inspection.layer_ffns[1].matrices(inspection.checkpoint, expert=4)["down"]
    assert torch.equal(torch.from_numpy(down.stored.whole()), model.state_dict()[f"layers.1.mlp.{name}.4.b.weight"])
    assert not check_model(tmp_path).findings


IN_SEQUENCE = "nn.Sequential(nn.Linear(c.size, c.wide), nn.GELU(), nn.Linear(c.wide, c.size))"
NET_OF_EXPERTS = MIXTURE.replace("self.experts", "self.net")
MIXING_NET = f"{CHOOSING}{MIXING}return y".replace("self.experts", "self.net")


def roles(folder):
    return [(ffn.role, ffn.experts, ffn.basis) for ffn in inspect_model(folder).layer_ffns]


def test_a_list_of_the_same_name_in_another_layer_holds_no_experts(tmp_path):
    init = f"self.is_dense = layer_idx == 0\nif self.is_dense: self.net = {IN_SEQUENCE}\nelse: {NET_OF_EXPERTS}"
    build(tmp_path, source(init, f"if self.is_dense: return self.net(x)\n{MIXING_NET}", EXPERTS))
    assert roles(tmp_path) == [("dense", None, "code"), ("routed_experts", 6, "code"), ("routed_experts", 6, "code")]
    assert not check_model(tmp_path).findings


def test_experts_that_wrap_their_ffn(tmp_path):
    expert = f"""
    class Expert(nn.Module):
        def __init__(self, c):
            super().__init__()
            self.net = {IN_SEQUENCE}
        def forward(self, x):
            return self.net(x)
    """
    build(tmp_path, source(NET_OF_EXPERTS, MIXING_NET, expert))
    assert roles(tmp_path) == [("routed_experts", 6, "code")] * 3


def test_a_list_of_any_name_beside_a_shared_expert_of_the_same_class(tmp_path):
    build(tmp_path, source(f"{NET_OF_EXPERTS}; self.fixed = Expert(c)", f"{MIXING_NET} + self.fixed(x)", EXPERTS))
    assert set(roles(tmp_path)) == {("routed_experts", 6, "code"), ("shared_experts", None, "code")}


def test_ffns_in_series_are_no_experts(tmp_path):
    forward = "x = x + self.net[0](x)\nw = self.gate(x).softmax(-1)\nreturn self.net[1](w[:, :1] * x)"
    build(tmp_path, source(NET_OF_EXPERTS.replace("6", "2"), forward, EXPERTS))
    assert {role for role, *_ in roles(tmp_path)} == {"dense"}


def test_a_list_with_fewer_members_than_the_router_has_scores_is_not_surely_dense(tmp_path):
    build(tmp_path, source(NET_OF_EXPERTS.replace("range(6)", "range(4)"), MIXING_NET, EXPERTS))
    assert {basis for *_, basis in roles(tmp_path)} == {"inferred"}


def test_a_list_of_any_name_in_a_layer_that_building_does_not_reach(tmp_path):
    text = source(NET_OF_EXPERTS, MIXING_NET, EXPERTS).replace("range(config.depth)", "torch.arange(3).tolist()")
    beside = "self.mlp, self.ff, self.norm = Ffn(config, 0), Expert(config), nn.LayerNorm(8)"
    build(tmp_path, text.replace("self.mlp = Ffn(config, layer_idx)", beside), hidden_size=8)
    assert {(ffn.form.spec, ffn.basis) for ffn in inspect_model(tmp_path).layer_ffns} == {("plain:relu", "inferred")}


def test_an_adapter_on_an_expert_in_a_list_of_any_name(tmp_path):
    tensors = build(tmp_path / "base", source(NET_OF_EXPERTS, MIXING_NET, EXPERTS)).state_dict()
    module, first, second = "layers.1.mlp.net.4.b", torch.randn(2, 24), torch.randn(8, 2)
    factors = {f"base_model.model.{module}.lora_A.weight": first, f"base_model.model.{module}.lora_B.weight": second}
    (tmp_path / "lora").mkdir()
    save_file(factors, tmp_path / "lora" / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["4.b"]}
    (tmp_path / "lora" / "adapter_config.json").write_text(json.dumps(settings))
    inspection = inspect_model(tmp_path / "lora", base=tmp_path / "base")
    ffn = inspection.layer_ffns[1]
    down = torch.from_numpy(ffn.matrices(inspection.checkpoint, expert=4)["down"].stored.whole())
    assert torch.allclose(down, tensors[f"{module}.weight"] + second @ first, atol=1e-5)
    assert len(inspection.checkpoint.adapter.tensors_on(ffn.weights)) == 2


def test_a_list_of_any_name_in_a_model_that_was_loaded_with_a_head(tmp_path):
    with_head = torch.nn.ModuleDict({"model": build(tmp_path, source(NET_OF_EXPERTS, MIXING_NET, EXPERTS))})
    found = ffns_in_memory(with_head, inspect_model(tmp_path).checkpoint)
    assert [(ffn.stack, ffn.experts) for ffn in found] == [("model.layers", 6)] * 3


def test_experts_in_no_list_are_not_surely_dense(tmp_path):
    init = "self.gate = nn.Linear(c.size, 2); self.first, self.second = Expert(c), Expert(c)"
    mixing = "w = self.gate(x).softmax(-1)\nreturn w[:, :1] * self.first(x) + w[:, 1:] * self.second(x)"
    build(tmp_path, source(init, mixing, EXPERTS))
    for ffn in inspect_model(tmp_path).layer_ffns:
        assert ffn.basis == "inferred"
        assert "one of 2 experts" in ffn.doubts[0]


def test_a_bias_that_is_added_through_a_view_also_weighs(tmp_path):
    choosing = "s = self.gate(x).sigmoid()\nrank = s.view(-1, 6)\nrank += self.nudge\nchosen = rank.topk(2)[1]"
    init = f"{MIXTURE}; self.nudge = nn.Parameter(torch.randn(6))"
    model = build(tmp_path, source(init, f"{choosing}\nweights = s.gather(1, chosen){MIXING}return y", EXPERTS))
    mixture, block, x = inspect_model(tmp_path).mixtures[0], model.layers[0].mlp, torch.randn(5, 8)
    assert (mixture.basis, mixture.routing.text) == ("code", "sigmoid, top 2 with selection bias that also weighs")
    choice = route(mixture.routing, block.gate(x), block.nudge)
    outputs = torch.stack([expert(x) for expert in block.experts], dim=1)[torch.arange(5)[:, None], choice.experts]
    torch.testing.assert_close((outputs * choice.weights[..., None]).sum(1), block(x))


def test_a_selection_bias_that_the_code_never_uses_is_a_doubt_and_no_obstacle(tmp_path):
    init = f"{MIXTURE}; self.expert_bias = nn.Parameter(torch.randn(6))"
    build(tmp_path, source(init, f"{CHOOSING}{MIXING}return y", EXPERTS))
    mixture = inspect_model(tmp_path).mixtures[0]
    assert (mixture.routing.text, mixture.obstacle) == ("softmax, top 2", None)
    assert "chooses without it" in mixture.doubts[0]


GROUPED = """
class Grouped(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, outputs, inputs))
    def forward(self, x, counts):
        parts = x.split(counts)
        return torch.cat([F.linear(parts[n], self.weight[n]) for n in range(6)])
"""


def test_projections_that_are_grouped_by_expert(tmp_path):
    init = "self.a, self.b, self.gate = Grouped(c.size, 2 * c.wide), Grouped(c.wide, c.size), nn.Linear(c.size, 6)"
    forward = f"""
    {CHOOSING}
    order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=6).tolist()
    u, g = self.a(x[order // 2], counts).chunk(2, -1)
    y = self.b(F.gelu(g) * u, counts) * weights.flatten()[order, None]
    return torch.zeros_like(x).index_add(0, order // 2, y)
    """
    build(tmp_path, source(init, forward, GROUPED), hidden_act="silu")
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert (ffn.basis, ffn.form.spec, ffn.fused, ffn.experts) == ("code", "geglu:gelu", "up_first", 6)


@pytest.mark.parametrize(("rows", "basis"), [(5, "inferred"), (8, "code")])
def test_a_router_may_be_built_with_other_rows_than_there_are_experts(tmp_path, rows, basis):
    init = MIXTURE.replace("c.size, 6,", f"c.size, {rows},")
    build(tmp_path, source(init, f"{CHOOSING}{MIXING}return y", EXPERTS))
    assert inspect_model(tmp_path).layer_ffns[0].basis == basis
    assert not check_model(tmp_path).findings


def test_a_stack_without_a_router_is_not_surely_one_of_experts(tmp_path):
    init = "self.a, self.b = nn.Parameter(torch.ones(2, 8, 24)), nn.Parameter(torch.ones(2, 24, 8))"
    build(tmp_path, source(init, "return torch.bmm(F.relu(torch.bmm(x, self.a)), self.b)"))
    assert "no router was seen" in inspect_model(tmp_path).layer_ffns[0].doubts[0]


def test_a_mixture_may_hold_the_norm_that_feeds_it(tmp_path):
    init = f"{MIXTURE}; self.ff_norm = nn.LayerNorm(c.size)"
    build(tmp_path, source(init, f"x = self.ff_norm(x)\n{CHOOSING}{MIXING}return y", EXPERTS))
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert (ffn.basis, ffn.mixture.basis, ffn.mixture.obstacle) == ("code", "code", None)


def test_a_selection_bias_with_a_factor_is_not_followed(tmp_path):
    choosing = "s = self.gate(x).sigmoid()\nchosen = torch.add(s, self.nudge, alpha=2).topk(2)[1]"
    init = f"{MIXTURE}; self.nudge = nn.Parameter(torch.randn(6))"
    build(tmp_path, source(init, f"{choosing}\nweights = s.gather(1, chosen){MIXING}return y", EXPERTS))
    assert inspect_model(tmp_path).mixtures[0].basis != "code"


def test_layers_that_may_be_dense_or_sparse_are_not_surely_either(tmp_path):
    choice = "Expert(config) if layer_idx in torch.arange(2).tolist() else Ffn(config, layer_idx)"
    text = source(MIXTURE, f"{CHOOSING}{MIXING}return y", EXPERTS).replace("Ffn(config, layer_idx)", choice)
    write(tmp_path, text)
    assert "code" not in {ffn.basis for ffn in inspect_model(tmp_path).layer_ffns}
    build(tmp_path, text)
    assert not check_model(tmp_path).findings


ROUTED = f"{CHOOSING}{MIXING}return y"
IN_SERIES = f"""{EXPERTS.replace("class Expert", "class Half")}
class Expert(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.first, self.second = Half(c), Half(c)
    def forward(self, x):
        return self.second(self.first(x))
"""
DOWN = "nn.Linear(c.wide, c.size)"


def with_one_up(down):
    init = MIXTURE.replace("Expert(c)", down) + "; self.up = nn.Linear(c.size, c.wide)"
    forward = ROUTED.replace("expert(x[token])", "expert(F.relu(self.up(x[token])))")
    return source(init, forward).replace("self.experts", "self.downs")


UNRECOGNISED = {
    "experts of two FFNs in series": (source(MIXTURE, ROUTED, IN_SERIES), "second.b"),
    "a router's matrix that is applied twice": (
        source(
            f"{MIXTURE}; self.pre = nn.Linear(c.size, c.size)",
            ROUTED.replace("gate(x)", "gate(self.pre(F.relu(self.pre(x))))"),
            EXPERTS,
        ),
        "pre",
    ),
    "one up for a list of downs": (with_one_up(DOWN), "downs.4"),
    "one up for a list of wrapped downs": (with_one_up(f"nn.Sequential(nn.Dropout(), {DOWN})"), "downs.4"),
}


@pytest.mark.parametrize("name", UNRECOGNISED)
def test_an_ffn_is_missing_only_if_a_matrix_that_the_code_names_is(tmp_path, name):
    text, matrix = UNRECOGNISED[name]
    tensors = build(tmp_path, text).state_dict()
    assert not check_model(tmp_path).findings
    kept = {key: tensors[key] for key in tensors if not (key.startswith("layers.1.") and f".{matrix}." in key)}
    save_file(kept, tmp_path / "model.safetensors")
    assert "FFN220" in [finding.code for finding in check_model(tmp_path).findings]


BY_NUMBER = ROUTED.replace("n, expert in enumerate(self.experts)", "n in range(6)").replace(
    "expert(", "self.experts[n]("
)
BY_MASK = BY_NUMBER.replace("chosen == n", "F.one_hot(chosen, 6).permute(2, 1, 0)[n]").replace(
    "token, slot =", "slot, token ="
)
SCATTERED = f"""{CHOOSING}
weights = torch.zeros(len(x), 6).scatter(1, chosen, weights)
return sum(weights[:, n, None] * expert(x) for n, expert in enumerate(self.experts))"""
DEPARTURES = {
    "the best one's weight for all": (ROUTED, "weights[token, slot,", "weights[token, 0,"),
    "the other winner's weight": (ROUTED, "weights[token, slot,", "weights[token, 1 - slot,"),
    "experts in reverse": (ROUTED, "== n", "== 5 - n"),
    "numbers in reverse": (BY_NUMBER, "== n", "== 5 - n"),
    "masks in reverse": (BY_MASK, "0)[n]", "0)[5 - n]"),
    "a skipped expert": (ROUTED, "    token,", "    if n == 3:\n        continue\n    token,"),
    "a skipped number": (BY_NUMBER, "    token,", "    if n == 3:\n        continue\n    token,"),
    "a short loop": (BY_NUMBER, "range(6)", "range(1, 6)"),
    "a short loop over masks": (BY_MASK, "range(6)", "range(5)"),
    "a sum added to itself": (ROUTED, "return y", "return y + y"),
    "a sum that starts at one": (ROUTED, "zeros_like", "ones_like"),
    "weights scattered into ones": (SCATTERED, "torch.zeros", "torch.ones"),
    "weights scattered into halves": (SCATTERED, "zeros(len(x), 6)", "full((len(x), 6), 0.5)"),
}


@pytest.mark.parametrize("name", DEPARTURES)
def test_code_that_departs_from_its_routers_choice_leaves_a_doubt(tmp_path, name):
    usual, old, new = DEPARTURES[name]
    x, outputs, bases = torch.randn(64, 8), [], []
    for forward in (usual, usual.replace(old, new)):
        outputs.append(build(tmp_path, source(MIXTURE, forward, EXPERTS)).layers[0].mlp(x))
        bases.append(inspect_model(tmp_path).mixtures[0].basis)
    assert not torch.allclose(*outputs)
    assert bases == ["code", "inferred"]


@pytest.mark.parametrize("steps", ["softmax(1).topk(2)", "softmax(-1).topk(2, dim=1)"])
@pytest.mark.parametrize(("flattening", "basis"), [("", "inferred"), ("x = x.view(-1, 8)\n", "code")])
def test_axis_1_counts_the_experts_only_once_the_input_is_flattened(tmp_path, steps, flattening, basis):
    build(tmp_path, source(MIXTURE, flattening + ROUTED.replace("softmax(-1).topk(2)", steps), EXPERTS))
    assert inspect_model(tmp_path).mixtures[0].basis == basis
