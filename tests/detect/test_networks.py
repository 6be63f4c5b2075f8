"""Lists whose members are whole networks, whatever the lists are called."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from ffn_inspect import check_model, count_params, diff_models, inspect_model, verify_model
from ffn_inspect.activations.watch import Watcher
from fixtures.own_source import HEAD, build, source, write

PARTS = f"""{HEAD}
class Attention(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.v = nn.Linear(c.size, c.size)
    def forward(self, x):
        return self.v(x)

class Mlp(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(c.size, c.wide), nn.Linear(c.wide, c.size)
    def forward(self, x):
        return self.fc2(F.relu(self.fc1(x)))

class Block(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.mixer, self.mlp = Attention(c), Mlp(c)
    def forward(self, x):
        x = x + self.mixer(x)
        return x + self.mlp(x)

class Network(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.stem, self.layers = Mlp(c), nn.ModuleList([Block(c) for _ in range(c.depth)])
        self.head = nn.Linear(c.size, c.size)
    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

class Mixture(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.experts, self.router = nn.ModuleList([MEMBER(c) for _ in range(3)]), nn.Linear(c.size, 3)
    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(1)
        return sum(member(x) * weights * (chosen == n) for n, member in enumerate(self.experts))

class Model(PreTrainedModel):
    config_class = Settings
    def __init__(self, config):
        super().__init__(config)
        self.levels = nn.ModuleList([Mixture(config) for _ in range(2)])
"""
NETWORKS = PARTS.replace("MEMBER", "Network")
KEYS = {"hidden_size": 8, "num_hidden_layers": 2, "num_experts": 3, "num_experts_per_tok": 1, "hidden_act": "relu"}


def paths_of(model):
    return {name for name, _ in model.named_modules() if name.endswith(".mlp")}


@pytest.mark.parametrize("name", ["experts", "members"])
@pytest.mark.parametrize("without", [None, "modeling.py", "model.safetensors"])
def test_the_ffns_of_networks_are_dense_and_the_active_count_is_unknown(tmp_path, name, without):
    model = build(tmp_path, NETWORKS.replace("experts", name), **KEYS)
    if without:
        (tmp_path / without).unlink()
    inspection, counts = inspect_model(tmp_path), count_params(tmp_path)
    in_layers = inspection.layer_ffns
    assert {ffn.path for ffn in in_layers} == paths_of(model)
    assert {(ffn.role, ffn.basis) for ffn in in_layers} == {
        ("dense", "inferred" if without == "modeling.py" else "code")
    }
    assert not inspection.unrecognised
    assert not [finding for finding in check_model(tmp_path).findings if finding.severity != "note"]
    assert counts.active is None
    if without != "model.safetensors":
        assert counts.total == model.num_parameters()
        assert counts.ffn_flops is None
        (note,) = [note for note in inspection.notes if "whole networks" in note]
        assert f"levels.#.{name} are whole networks" in note


def test_members_that_are_single_blocks(tmp_path):
    model = build(tmp_path, PARTS.replace("MEMBER", "Block"), **KEYS)
    ffns = inspect_model(tmp_path).layer_ffns
    assert {(ffn.path, ffn.role, ffn.basis) for ffn in ffns} == {(path, "dense", "code") for path in paths_of(model)}
    assert count_params(tmp_path).active is None


def test_each_network_is_verified_compared_and_watched_by_itself(tmp_path):
    model = build(tmp_path / "a", NETWORKS, depth=2)
    assert verify_model(tmp_path / "a", trust_remote_code=True).status == "verified"
    assert verify_model(tmp_path / "a", trust_remote_code=True, claim="plain:silu").status == "mismatch"
    watcher = Watcher(model, inspect_model(tmp_path / "a"), None)
    assert {name.rpartition(".fc")[0] for name in watcher.places} == paths_of(model)

    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert diff_models(tmp_path / "a", tmp_path / "b").status == "same"
    tensors = model.state_dict() | {"levels.1.experts.2.layers.0.mlp.fc1.weight": torch.randn(24, 8)}
    save_file(tensors, tmp_path / "b" / "model.safetensors")
    assert diff_models(tmp_path / "a", tmp_path / "b").status == "different"


@pytest.mark.parametrize(
    "member",
    [
        {"net.0.proj.weight": (24, 8), "net.2.weight": (8, 24)},
        {"net.0.w1.weight": (24, 8), "net.0.w3.weight": (24, 8), "net.2.weight": (8, 24)},
        {"0.base.weight": (24, 8), "0.lora.weight": (2, 8), "2.base.weight": (8, 24), "2.lora.weight": (2, 24)},
    ],
)
def test_an_expert_with_numbered_parts_is_no_network(tmp_path, member):
    tensors = {f"layers.0.mlp.experts.{n}.{name}": torch.ones(member[name]) for n in range(3) for name in member}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    assert {weight.count for weight in inspect_model(tmp_path).checkpoint.weights} == {3}


LONE = """
class Expert(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.a, self.b = nn.Linear(c.size, c.wide), nn.Linear(c.wide, c.size)
    def forward(self, x):
        return self.b(F.relu(self.a(x)))
"""


def test_the_only_member_of_a_list_is_dense_if_no_router_weighs_it(tmp_path):
    init = "self.experts = nn.ModuleList([Expert(c)])"
    model = build(tmp_path, source(init, "return self.experts[0](x)", LONE))
    ffns = inspect_model(tmp_path).layer_ffns
    assert [(ffn.role, ffn.basis, ffn.mixture) for ffn in ffns] == [("dense", "code", None)] * 3
    assert count_params(tmp_path).active == model.num_parameters()
    assert verify_model(tmp_path, trust_remote_code=True).status == "verified"

    weighed = "return self.experts[0](x) * self.gate(x).sigmoid()"
    build(tmp_path, source(f"{init}; self.gate = nn.Linear(c.size, 1)", weighed, LONE))
    assert {ffn.role for ffn in inspect_model(tmp_path).layer_ffns} == {"routed_experts"}


def test_a_key_within_a_list_of_configs_is_cited_without_a_value(tmp_path):
    init = 'wide = c.members[0]["wide"]\nself.a, self.b = nn.Linear(c.size, wide), nn.Linear(wide, c.size)'
    write(tmp_path, source(init, "return self.b(F.relu(self.a(x)))"), members=[{"wide": 20}])
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert ffn.intermediate_size == 20
    assert ffn.evidence[-1].text.endswith("builds it from members.wide")


def test_experts_that_only_the_tensors_show_to_be_networks_are_not_missing(tmp_path):
    text = PARTS.replace("MEMBER", "Block").replace("self.mixer", "self.attn").replace("Attention", "Blend")
    text = text.replace("self.levels", "self.layers")
    build(tmp_path, text, **KEYS)
    assert {ffn.role for ffn in inspect_model(tmp_path).layer_ffns} == {"dense"}
    assert not check_model(tmp_path).findings
