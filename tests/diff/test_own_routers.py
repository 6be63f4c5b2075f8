"""Routers that only a model's own code has. Whether two models compute the same is told by running them."""

import pytest
import torch
from safetensors.torch import save_file

from fixtures.own_experts import mixture_of_modules
from fixtures.own_source import THREE, build

ROUTER = "self.router = nn.Linear(c.size, 4, bias=False)"
NORMED = "self.router = nn.Sequential(nn.Linear(c.size, 4), nn.LayerNorm(4, c.value))"
HEATED = f"{ROUTER}; self.heat, self.value = nn.Parameter(torch.ones(1)), c.value"


def model(folder, router, logits="self.router(rows)", value=0.5):
    text = mixture_of_modules(THREE, "").replace(ROUTER, router).replace("self.router(rows)", logits)
    return build(folder, text, depth=1, value=value)


def compute_the_same(a, b):
    x = torch.randn(32, 8)
    return torch.allclose(a.layers[0].mlp(x), b.layers[0].mlp(x), atol=1e-5)


@pytest.mark.parametrize(
    ("router", "logits", "code"),
    [
        (NORMED, "self.router(rows)", 1),
        (HEATED, "(self.router(rows) * self.heat.clamp(max=self.value))", 1),
        (f"{ROUTER}; self.value = c.value", "self.router(rows).clamp(max=self.value)", 2),
    ],
)
def test_a_constant_of_the_router_that_differs_is_not_the_same(tmp_path, cli, router, logits, code):
    a, b = model(tmp_path / "a", router, logits), model(tmp_path / "b", router, logits, value=0.1)
    assert not compute_the_same(a, b)
    assert cli("diff", tmp_path / "a", tmp_path / "a").code == 0
    assert cli("diff", tmp_path / "a", tmp_path / "b").code == code


@pytest.mark.parametrize(
    ("following", "is_same"), [(("router.0", "router.1"), True), (("router.0",), False), ((), False)]
)
def test_experts_may_change_places_if_the_routers_network_follows(tmp_path, cli, following, is_same):
    a, b = model(tmp_path / "a", NORMED), model(tmp_path / "b", NORMED)
    before = {name: tensor + 0.3 * torch.randn(tensor.shape) for name, tensor in a.state_dict().items()}
    order, after = [2, 1, 0, 3], {}
    for name, tensor in before.items():
        start, _, rest = name.partition("experts.")
        source = before[f"{start}experts.{order[int(rest[0])]}{rest[1:]}"] if rest else tensor
        after[name] = source[order] if any(module in name for module in following) else source
    for folder, each, tensors in (("a", a, before), ("b", b, after)):
        each.load_state_dict(tensors)
        save_file(tensors, tmp_path / folder / "model.safetensors")
    assert compute_the_same(a, b) == is_same
    assert cli("diff", tmp_path / "a", tmp_path / "b").code == (0 if is_same else 1)


def test_a_rule_that_is_known_on_one_side_only_is_not_the_same(tmp_path, cli):
    a = model(tmp_path / "a", ROUTER)
    text = (tmp_path / "a" / "modeling.py").read_text().replace(".topk(2, -1)", ".sort(-1)")
    b = build(tmp_path / "b", text, depth=1, value=0.5)
    assert not compute_the_same(a, b)
    assert cli("diff", tmp_path / "a", tmp_path / "b").code == 2


@pytest.mark.parametrize(("changed", "is_same"), [("noise", True), ("router", False)])
def test_a_tensor_that_the_router_does_not_use_may_change(tmp_path, cli, changed, is_same):
    router = f"{ROUTER}; self.noise = nn.Linear(c.size, 4, bias=False)"
    a, b = model(tmp_path / "a", router), model(tmp_path / "b", router)
    torch.nn.init.normal_(b.layers[0].mlp.get_submodule(changed).weight)
    save_file(b.state_dict(), tmp_path / "b" / "model.safetensors")
    assert compute_the_same(a, b) == is_same
    assert cli("diff", tmp_path / "a", tmp_path / "b").code == (0 if is_same else 1)
