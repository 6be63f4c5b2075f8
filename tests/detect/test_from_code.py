"""Each model here is run by torch, and what the reader says of its source has to give the same numbers."""

import json
import math
import textwrap

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from ffn_inspect import check_model, inspect_model
from ffn_inspect.detect.from_code import scalars
from ffn_inspect.detect.from_code.identify import identify
from ffn_inspect.forms import Form, formulas
from ffn_inspect.params import count
from fixtures.hub_fixture import hub  # noqa: F401
from tools.census import code_score

HEAD = """
import math
from functools import partial
import torch
import torch.nn.functional as F
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN

class Settings(PretrainedConfig):
    def __init__(self, size=8, factor=3, act="gelu_new", depth=3, **others):
        self.size, self.act, self.depth = size, act, depth
        self.wide = factor * size
        super().__init__(**others)
"""
TAIL = """
class Layer(nn.Module):
    def __init__(self, config, layer_idx):
        super().__init__()
        self.mlp = Ffn(config, layer_idx)
    def forward(self, x):
        return x + self.mlp(x)

class Model(PreTrainedModel):
    config_class = Settings
    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.ModuleList([Layer(config, n) for n in range(config.depth)])
        self.head = nn.Linear(config.size, 2)
"""
AUTO_MAP = {"AutoConfig": "modeling.Settings", "AutoModel": "modeling.Model"}
TWO = "self.a = nn.Linear(c.size, c.wide); self.b = nn.Linear(c.wide, c.size)"
FUSED = "self.a = nn.Linear(c.size, 2 * c.wide); self.b = nn.Linear(c.wide, c.size)"
THREE = TWO + "; self.c = nn.Linear(c.size, c.wide)"


def source(init, forward, before=""):
    init, forward = (textwrap.indent(textwrap.dedent(text).strip(), " " * 8) for text in (init, forward))
    ffn = "class Ffn(nn.Module):\n    def __init__(self, c, layer_idx):\n        super().__init__()\n"
    return f"{HEAD}\n{textwrap.dedent(before)}\n{ffn}{init}\n    def forward(self, x):\n{forward}\n{TAIL}"


def write(folder, text, **config):
    folder.mkdir(exist_ok=True)
    (folder / "modeling.py").write_bytes(text if isinstance(text, bytes) else text.encode())
    (folder / "config.json").write_text(json.dumps({"model_type": "novel", "auto_map": AUTO_MAP} | config))


def build(folder, text, **config):
    """Run the source, as the reader must not."""
    write(folder, text, **config)
    names = {"__name__": __name__}
    exec(text, names)
    torch.manual_seed(0)
    model = names["Model"](names["Settings"](**config)).eval()
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")
    return model


def recomputed(ffn, model, x):
    tensors = model.state_dict()

    def project(projection, x):
        weight = tensors[projection.weight.name]
        return x @ (weight if projection.transposed else weight.T) + (projection.bias and tensors[projection.bias.name])

    gate, up = ffn.gate and project(ffn.gate, x), project(ffn.up, x)
    if ffn.fused:
        gate, up = formulas.split_fused(up, ffn.fused)
    return project(ffn.down, formulas.hidden(ffn.form, gate, up))


FOLLOWED = {
    "default of the config class": (TWO + "; self.f = ACT2FN[c.act]", "return self.b(self.f(self.a(x)))"),
    "gate by data flow": (THREE, "return self.b(self.a(x) * F.silu(self.c(x)))"),
    "other gate": (THREE, "return self.b(F.gelu(self.a(x), approximate='tanh') * self.c(x))"),
    "up first": (FUSED, "u, g = self.a(x).chunk(2, dim=-1)\nreturn self.b(u * g * torch.sigmoid(g))"),
    "split": (FUSED + "; self.w = c.wide", "g, u = self.a(x).split([self.w] * 2, -1)\nreturn self.b(g.relu() * u)"),
    "slices": (FUSED, "y = self.a(x)\nn = y.shape[-1] // 2\nreturn self.b(F.gelu(y[..., n:]) * y[..., :n])"),
    "pair axis": (FUSED, "g, u = self.a(x).view(*x.shape[:-1], 2, -1).unbind(-2)\nreturn self.b(g.relu() * u)"),
    "pair axis last": (FUSED, "y = self.a(x).unflatten(-1, (-1, 2))\nreturn self.b(y[..., 0].relu() * y[..., 1])"),
    "threshold": (TWO, "return self.b(F.threshold(self.a(x), 0.3, 0.0))"),
    "threshold by a mask": (
        THREE,
        "g = self.a(x)\ny = torch.zeros_like(g)\non = torch.ge(g, 0.2)\ny[on] = g[on]\nreturn self.b(y * self.c(x))",
    ),
    "glu": (FUSED, "return self.b(F.glu(self.a(x)))"),
    "interleaved and clamped": (
        FUSED,
        """
        y = self.a(x)
        g, u = y[..., ::2].clamp(max=7.0), y[..., 1::2].clamp(min=-7.0, max=7.0)
        return self.b((u + 1) * g * torch.sigmoid(1.702 * g))
        """,
    ),
    "clamp after": (THREE, "return self.b(F.silu(self.a(x)).clamp(max=5) * self.c(x).clip(-5, 5))"),
    "spelled out": (TWO, "y = self.a(x)\nreturn self.b(y * 0.5 * (1.0 + torch.erf(y / math.sqrt(2))))"),
    "in place": (TWO, "y = self.a(x)\nz = y\nF.relu(z, inplace=True)\nz.pow_(2)\nreturn self.b(y)"),
    "sequential": (
        "self.net = nn.Sequential(nn.Linear(c.size, c.wide), nn.Mish(), nn.Dropout(), nn.Linear(c.wide, c.size))",
        "return self.net(x.float()).to(x.dtype)",
    ),
    "by layer": (TWO + "; self.f = F.relu if layer_idx == 1 else F.silu", "return self.b(self.f(self.a(x)))"),
    "by layer in the forward": (TWO + "; self.n = layer_idx", "return self.b([F.relu, F.silu][self.n % 2](self.a(x)))"),
    "open branch that agrees": (
        TWO,
        "if x.shape[0] > 3:\n    return self.b(F.silu(self.a(x)))\ny = self.a(x)\nreturn self.b(y * y.sigmoid())",
    ),
    "factory": (
        TWO + "; self.f = Act.build('soft')",
        "return self.b(self.f(self.a(x)))",
        """
        class Act:
            @classmethod
            def build(cls, name):
                return {"soft": partial(nn.GELU, approximate="tanh"), "hard": nn.ReLU}[name]()
        """,
    ),
    "projections built alike": (
        "self.a, self.c, self.b = Dense(c.size, c.wide), Dense(c.size, c.wide), Dense(c.wide, c.size)",
        "return self.b(F.relu(self.c(x)) * self.a(x))",
        """
        class Dense(nn.Module):
            def __init__(self, inputs, outputs):
                super().__init__()
                self.weight, self.bias = nn.Parameter(torch.randn(outputs, inputs)), nn.Parameter(torch.randn(outputs))
            def forward(self, x):
                return x @ self.weight.t() + self.bias
        """,
    ),
}


def assert_read_rightly(folder, model):
    ffns = inspect_model(folder).layer_ffns
    assert [ffn.basis for ffn in ffns] == ["code"] * 3
    x = torch.randn(64, 8) * 10
    for ffn, layer in zip(ffns, model.layers, strict=True):
        torch.testing.assert_close(recomputed(ffn, model, x), layer.mlp(x), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("case", FOLLOWED)
def test_the_form_that_is_read_computes_what_the_code_does(tmp_path, case):
    assert_read_rightly(tmp_path, build(tmp_path, source(*FOLLOWED[case])))
    assert not [finding for finding in check_model(tmp_path).findings if finding.severity != "note"]


def test_a_layer_that_is_changed_after_it_is_built(tmp_path):
    text = source(TWO + "; self.f = nn.ReLU()", "return self.b(self.f(self.a(x)))")
    assert_read_rightly(tmp_path, build(tmp_path, text + "        self.layers[1].mlp.f = nn.SiLU()\n"))


def test_a_layer_that_bypasses_its_ffns_forward_leaves_a_doubt(tmp_path):
    text = source(TWO, "return self.b(F.relu(self.a(x)))")
    build(tmp_path, text.replace("x + self.mlp(x)", "self.mlp(x) if x.is_cuda else self.mlp.b(self.mlp.a(x).tanh())"))
    assert {ffn.basis for ffn in inspect_model(tmp_path).layer_ffns} == {"inferred"}


NOT_FOLLOWED = {
    "unknown operation": "return self.b(torch.roll(F.gelu(self.a(x)), 1, -1))",
    "branches that differ": "y = self.a(x)\nreturn self.b(F.gelu(y) if x.is_cuda else F.relu(y))",
    "early return": "if x.is_cuda:\n    return self.b(F.relu(self.a(x)))\nreturn self.b(F.gelu(self.a(x)))",
    "threshold with a floor": "return self.b(F.threshold(self.a(x), 0.0001, 0.1))",
    "distant clamp": "return self.b(F.gelu(self.a(x)).clamp(max=60000))",
    "factor": "return self.b(1.01 * F.gelu(self.a(x)))",
    "write to a view": "y = F.gelu(self.a(x))\ny[..., :2].zero_()\nreturn self.b(y)",
    "write to items": "y = F.gelu(self.a(x))\ny[..., 0] = 0\nreturn self.b(y)",
    "kernel": "import kernels\ny = F.gelu(self.a(x))\nkernels.scale(y)\nreturn self.b(y)",
    "loop of unknown length": "y = self.a(x)\nfor _ in range(x.shape[0]):\n    y = F.gelu(y)\nreturn self.b(y)",
    "break": "y = F.relu(self.a(x))\nfor _ in (1,):\n    if x.is_cuda:\n        break\n    y = y * y\nreturn self.b(y)",
    "fallback": "y = self.a(x)\ntry:\n    from fast import f\nexcept ImportError:\n    f = F.gelu\nreturn self.b(f(y))",
    "list": "fs = [F.gelu]\nif x.is_cuda:\n    fs.append(F.relu)\nreturn self.b(fs[-1](self.a(x)))",
    "function of the output": "return self.b(F.gelu(self.a(x))).tanh()",
    "clamped output": "y = self.b(F.gelu(self.a(x)))\ny.clamp_(-5, 5)\nreturn y",
    "shifted output": "return self.b(F.gelu(self.a(x))) + 1",
    "output times input": "return self.b(F.gelu(self.a(x))) * x",
    "rolled output": "return self.b(F.gelu(self.a(x))).roll(1, -1)",
    "scaled input": "return self.b(F.gelu(self.a(x * 2)))",
    "function of the input": "return self.b(F.gelu(self.a(x.relu() if x.is_cuda else x)))",
    "integers": "return self.b(F.gelu(self.a(x)).to(torch.int8).float())",
}


@pytest.mark.parametrize("case", NOT_FOLLOWED)
def test_what_is_not_followed_is_a_doubt_that_cites_its_line(tmp_path, case):
    build(tmp_path, source(TWO, NOT_FOLLOWED[case]))
    for ffn in inspect_model(tmp_path).layer_ffns:
        assert ffn.basis != "code"
        assert "modeling.py:" in ffn.doubts[0]


OWN_NORM = """
class OwnNorm({base}):
    def __init__(self, size):
        {init}
    def forward(self, x):
        return {result}
"""
WITH_WEIGHT = "super().__init__(); self.weight = nn.Parameter(torch.ones(size))"
RMS = "x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)"
CENTRED = "(x - x.mean(-1, keepdim=True))"


@pytest.mark.parametrize(
    ("base", "init", "result", "expected"),
    [
        ("nn.Module", WITH_WEIGHT, f"self.weight * {RMS}", {"type": "rms", "eps": 1e-6}),
        (
            "nn.Module",
            WITH_WEIGHT,
            f"self.weight * {CENTRED} / torch.sqrt(({CENTRED} ** 2).mean(-1, keepdim=True) + 1e-12)",
            {"type": "layer", "eps": 1e-12},
        ),
        ("nn.LayerNorm", "super().__init__(size, 1e-3)", "super().forward(x.float())", {"type": "layer", "eps": 1e-3}),
        ("nn.Module", WITH_WEIGHT, f"(1 + self.weight) * {RMS}", {"type": "other"}),
        ("nn.Module", WITH_WEIGHT, f"self.weight * {RMS}".replace("-1,", "0,"), {"type": "other"}),
        ("nn.Module", WITH_WEIGHT, "self.weight * x / (x.square().mean(-1, True).sqrt() + 1e-6)", {"type": "other"}),
    ],
)
def test_a_norm_of_the_repositorys_own_is_known_by_its_values(tmp_path, base, init, result, expected):
    norm = OWN_NORM.format(base=base, init=init, result=result)
    build(tmp_path, source(TWO + "; self.norm = OwnNorm(c.wide)", "return self.b(self.norm(self.a(x).relu()))", norm))
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert ffn.extra("norm").values == expected
    assert (ffn.basis == "code") == (expected["type"] != "other")


def test_an_ffn_within_a_module_that_is_named_for_attention(tmp_path):
    block = "class Block(nn.Module):\n    def __init__(self, *args):\n        super().__init__(); self.mlp = Ffn(*args)"
    text = source(*FOLLOWED["glu"], before=block).replace("self.mlp = Ffn(config,", "self.attention = Block(config,")
    build(tmp_path, text.replace("self.mlp(x)", "self.attention.mlp(x)"))
    assert [(ffn.module, ffn.basis) for ffn in inspect_model(tmp_path).ffns] == [("attention.mlp", "code")]


def test_a_change_to_the_config_that_a_branch_undoes_does_not_reach_later_layers(tmp_path):
    text = source(TWO + "; self.f = ACT2FN[c.act]", "return self.b(self.f(self.a(x)))")
    spare = "if torch.cuda.device_count() > 999: config.act = 'relu'; Ffn(config, 0); raise ValueError\n        "
    assert_read_rightly(tmp_path, build(tmp_path, text.replace("self.layers = ", spare + "self.layers = ")))


def test_a_layer_may_scale_its_ffn_but_not_bend_it(tmp_path):
    text = source(*FOLLOWED["glu"])
    for call, basis in {"0.5 * self.mlp(x)": "code", "self.mlp(x).relu()": "inferred"}.items():
        build(tmp_path, text.replace("self.mlp(x)", call))
        assert {ffn.basis for ffn in inspect_model(tmp_path).layer_ffns} == {basis}


@pytest.mark.parametrize(("axes", "order"), [("two d", "gate_first"), ("d two", "interleaved")])
def test_a_split_by_einops(tmp_path, axes, order):
    split = f"g, u = rearrange(self.a(x), '... ({axes}) -> two ... d', two=2)"
    write(tmp_path, source(FUSED, f"{split}\nreturn self.b(g.relu() * u)", "from einops import rearrange"))
    assert [(ffn.basis, ffn.fused) for ffn in inspect_model(tmp_path).ffns] == [("code", order)]


def test_an_order_without_a_name_is_not_guessed(tmp_path):
    forward = "u, g = self.a(x).unflatten(-1, (-1, 2)).unbind(-1)\nreturn self.b(g.relu() * u)"
    build(tmp_path, source(FUSED, forward), hidden_act="relu")
    assert {ffn.basis for ffn in inspect_model(tmp_path).layer_ffns} == {"unknown"}


@pytest.mark.parametrize(
    ("kind", "method", "statement", "basis"),
    [
        ("Settings", "from_dict", "given['act'] = 'relu'", "inferred"),
        ("Settings", "from_dict", "given.update(factor=4)", "inferred"),
        ("Settings", "get_config_dict", "given[str(cls)] = 1", "inferred"),
        ("Settings", "from_pretrained", "made.act = 'relu'", "inferred"),
        ("Model", "from_pretrained", "for layer in made.layers: layer.mlp.f = nn.ReLU()", "inferred"),
        ("Model", "from_pretrained", "made.layers[0].mlp = nn.Identity()", "inferred"),
        ("Model", "from_pretrained", "made.apply(swap)", "inferred"),
        ("Settings", "from_dict", "given['use_cache'] = False", "code"),
        ("Model", "from_pretrained", "named['dtype'] = 'auto'; made.config.pad_token_id = 0", "code"),
    ],
)
def test_a_loader_of_its_own_leaves_a_doubt_if_it_touches_the_ffn(tmp_path, kind, method, statement, basis):
    text = source(*FOLLOWED["default of the config class"], "def swap(module):\n    module.f = nn.ReLU()")
    loader = f"""
    @classmethod
    def {method}(cls, given, **named):
        made = super().{method}(given, **named)
        {statement}
        return made
"""
    header = next(line for line in text.splitlines() if line.startswith(f"class {kind}("))
    build(tmp_path, text.replace(header, header + loader))
    for ffn in inspect_model(tmp_path).layer_ffns:
        assert ffn.basis == basis
        assert basis == "code" or "as the model is loaded" in ffn.doubts[0]


def test_a_model_without_a_readable_ffn_says_why(tmp_path):
    text = source(TWO.replace("nn.Linear", "other.Dense"), "return self.b(self.a(x).relu())", "import other")
    line = 1 + next(at for at, line in enumerate(text.splitlines()) if "other.Dense" in line)
    build(tmp_path, source(*FOLLOWED["glu"]))
    write(tmp_path, text)
    assert any(f"modeling.py:{line} makes a with other.Dense" in note for note in inspect_model(tmp_path).notes)


def test_evidence_cites_the_line_and_the_key(tmp_path):
    text = source(*FOLLOWED["default of the config class"])
    build(tmp_path, text, act="relu")
    ffn = inspect_model(tmp_path).ffns[0]
    line = text.splitlines().index("        return self.b(self.f(self.a(x)))") + 1
    assert {f"modeling.py:{line} computes h = relu(u)", 'act = "relu"'} <= set(ffn.evidence)


def test_an_unexplained_tensor_forfeits_the_basis(tmp_path):
    model = build(tmp_path, source(*FOLLOWED["glu"]))
    save_file(model.state_dict() | {"layers.1.mlp.scale": torch.ones(24)}, tmp_path / "model.safetensors")
    assert [ffn.basis for ffn in inspect_model(tmp_path).layer_ffns] == ["code", "inferred", "code"]


def test_a_config_without_weights_is_counted(tmp_path):
    model = build(tmp_path, source(*FOLLOWED["up first"]), factor=5, depth=4)
    (tmp_path / "model.safetensors").unlink()
    inspection = inspect_model(tmp_path)
    assert [(ffn.basis, ffn.fused, ffn.layers) for ffn in inspection.ffns] == [("code", "up_first", (0, 1, 2, 3))]
    assert count(inspection).ffn == sum(parameter.numel() for parameter in model.layers.parameters())


def test_a_width_that_the_code_would_not_load_is_an_error(tmp_path):
    text = source(*FOLLOWED["glu"])
    build(tmp_path, text, factor=3)
    write(tmp_path, text, factor=4)
    assert [(f.code, f.severity, f.expected) for f in check_model(tmp_path).findings] == [("FFN201", "error", 32)]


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
        ("weights, chosen = (self.gate(x) / 2).softmax(-1).topk(2)", "y", None),
        ("weights, chosen = self.gate(x).softmax(-1).topk(2)\nweights = weights.sqrt()", "y", None),
        ("weights, chosen = self.gate(x).softmax(-1).topk(2)", "y.tanh()", None),
        ("weights, chosen = self.gate(x * 0.1).softmax(-1).topk(2)", "y", None),
        ("weights, chosen = self.gate(F.normalize(x)).softmax(-1).topk(2)", "y", None),
        ("weights, chosen = self.gate(x).softmax(-1).topk(2)\nchosen = (chosen + 1) % 6", "y", None),
        ("weights, chosen = self.gate(x).softmax(-1).topk(2)\nchosen = chosen.flip(-1)", "y", None),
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


def test_experts_that_are_scaled_before_they_are_weighted(tmp_path):
    mixing = MIXING.replace("expert(x[token])", "(2 * expert(x[token]))")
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


BLOCK = """
class Block(nn.Module):
    def __init__(self, size, widths, act):
        super().__init__()
        self.a, self.b = nn.Linear(size, widths[0]), nn.Linear(widths[0], size)
        self.widths, self.act = widths, act
    def forward(self, x):
        return self.b(self.act(self.a(x)) if self.widths[1] else F.relu(self.a(x)))
"""


@pytest.mark.parametrize(
    ("change", "last"), [("", "gelu"), ("if layer_idx == 3: c.widths[3][1] = 0", "relu")], ids=["kept", "changed"]
)
def test_layers_that_are_given_equal_lists_and_functions_keep_their_differences(tmp_path, change, last):
    act = "partial(F.gelu, approximate='tanh' if layer_idx == 1 else 'none')"
    init = f"self.ffn = Block(c.size, c.widths[layer_idx], {act})\n{change}"
    widths = [[24, 1], [24, 1], [16, 1], [24, 1]]
    model = build(tmp_path, source(init, "return self.ffn(x)", BLOCK), depth=4, widths=widths)
    ffns, x = inspect_model(tmp_path).layer_ffns, torch.randn(5, 8)
    assert [(ffn.basis, ffn.form.activation) for ffn in ffns] == [
        ("code", activation) for activation in ("gelu", "gelu_tanh", "gelu", last)
    ]
    for ffn, layer in zip(ffns, model.layers, strict=True):
        torch.testing.assert_close(recomputed(ffn, model, x), layer.mlp(x))


def assert_each_layer_is_as_read(folder, model):
    ffns, x = inspect_model(folder).layer_ffns, torch.randn(5, 8)
    for ffn, layer in zip(ffns, model.layers, strict=True):
        assert ffn.basis == "code"
        torch.testing.assert_close(recomputed(ffn, model, x), layer.mlp(x))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("pass", "pass"),
        ("own.act = 'relu' if n == 2 else own.act", "pass"),
        ("own.acts[0] = 'relu' if n == 2 else own.acts[0]", "pass"),
        ("pass", "if n == 2: own.act = 'relu'"),
        ("pass", "if n == 0: own.acts.reverse()"),
        ("pass", "if n == 1: self.layers[n].mlp.helper.factor = 'relu'"),
        ("pass", "if n == 1: vars(self.layers[n].mlp)['c'] = Settings(act='relu', acts=['tanh'])"),
    ],
)
def test_copies_of_a_config_and_helpers_keep_their_differences(tmp_path, before, after):
    helper = "import copy\nclass Helper:\n    def __init__(self):\n        self.factor = 'linear'"
    forward = "return self.b(ACT2FN[self.helper.factor](ACT2FN[CHOICE](self.a(x))))"
    choice = "self.c.acts[0] if 'acts' in CASE else self.c.act".replace("CASE", repr(before + after))
    layers = f"""self.layers = nn.ModuleList()
        for n in range(config.depth):
            own = copy.deepcopy(config)
            {before}
            self.layers.append(Layer(own, n))
            {after}"""
    text = source(f"{TWO}; self.c, self.helper = c, Helper()", forward.replace("CHOICE", choice), helper)
    text = text.replace("self.layers = nn.ModuleList([Layer(config, n) for n in range(config.depth)])", layers)
    act = "relu2" if "helper" in after else "silu"  # relu of it is still a known form
    assert_each_layer_is_as_read(tmp_path, build(tmp_path, text, act=act, acts=["gelu", "silu"], depth=4))


@pytest.mark.parametrize(
    ("holder", "act", "change"),
    [
        ("[F.relu]", "[0]", ".insert(0, F.silu)"),
        ("([F.relu],)", "[0][0]", "[0][0] = F.silu"),
        ("dict(act=F.relu)", "['act']", ".update(act=F.silu)"),
        ("nn.ModuleDict(dict(act=nn.ReLU()))", "['act']", "['act'] = nn.SiLU()"),
        ("nn.Sequential(nn.ReLU())", "", "[0] = nn.SiLU()"),
    ],
)
def test_a_container_that_is_changed_in_one_layer(tmp_path, holder, act, change):
    text = source(f"{TWO}; self.holder = {holder}", f"return self.b(self.holder{act}(self.a(x)))")
    assert_each_layer_is_as_read(tmp_path, build(tmp_path, f"{text}        self.layers[1].mlp.holder{change}"))


@pytest.mark.parametrize("widths", [[24, 24, 24], [24, 16, 24]])
def test_a_width_for_each_layer(tmp_path, widths):
    init = TWO.replace("c.wide", "c.widths[layer_idx]")
    write(tmp_path, source(init, "return self.b(F.relu(self.a(x)))"), widths=widths)
    assert [ffn.intermediate_size for ffn in inspect_model(tmp_path).layer_ffns] == widths


@pytest.mark.parametrize(("base", "start"), [("nn.Linear", "m, n"), ("nn.Module", "")])
def test_gate_and_up_that_hold_further_matrices_stay_two(tmp_path, base, start):
    projection = f"""
    class Adapted({base}):
        def __init__(self, m, n):
            super().__init__({start})
            self.weight, self.unused = nn.Parameter(torch.randn(n, m)), nn.Linear(m, 3)
        def forward(self, x):
            return F.linear(x, self.weight)
    """
    init = "self.a, self.c, self.b = Adapted(c.size, c.wide), Adapted(c.size, c.wide), nn.Linear(c.wide, c.size)"
    write(tmp_path, source(init, "return self.b(F.relu(self.a(x)) * self.c(x))", projection))
    assert {ffn.form.spec for ffn in inspect_model(tmp_path).layer_ffns} == {"reglu"}


def test_a_model_that_a_package_of_the_repository_registers(tmp_path):
    outer = """
from transformers import AutoModel, PreTrainedModel
from parts.tower import Model as Unused
from parts.settings import Settings

class Model(PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.tower = AutoModel.from_config(config)
"""
    write(tmp_path, outer, model_type="llama")
    tower = source(TWO, "return self.b(F.mish(self.a(x)))")
    registering = (
        "from transformers import AutoModel\nfrom .settings import Settings\nAutoModel.register(Settings, Model)"
    )
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/settings.py").write_text(HEAD)
    (tmp_path / "parts/tower.py").write_text(tower + registering)
    assert {(ffn.form.spec, ffn.basis) for ffn in inspect_model(tmp_path).layer_ffns} == {("plain:mish", "code")}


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


def test_a_part_whose_config_is_looked_up_by_a_registered_type(tmp_path):
    outer = """
from transformers import AutoConfig, AutoModel
from transformers.models.auto import CONFIG_MAPPING
AutoConfig.register("part", Settings)
AutoModel.register(Settings, Model)

class Whole(PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.tower = AutoModel.from_config(CONFIG_MAPPING["part"](depth=2))
"""
    text = source(TWO, "return self.b(F.mish(self.a(x)))") + outer
    write(tmp_path, text, auto_map=AUTO_MAP | {"AutoModel": "modeling.Whole"})
    assert [(ffn.form.spec, ffn.basis) for ffn in inspect_model(tmp_path).layer_ffns] == [("plain:mish", "code")] * 2


@pytest.mark.parametrize(("router", "codes"), [("self.gate = nn.Linear(c.size, 6)", []), ("", ["FFN224"])])
def test_a_router_further_out_is_not_missing(tmp_path, router, codes):
    init = f"self.inner = nn.ModuleDict(dict(experts=nn.ModuleList([Expert(c) for _ in range(6)])))\n{router}"
    build(tmp_path, source(init, "return self.inner.experts[0](x)", EXPERTS))
    assert [finding.code for finding in check_model(tmp_path).findings] == codes


HOSTILE = {
    "parentheses": "x = " + "(" * 5000 + ")" * 5000,
    "long sum": "x = " + "1+" * 50_000 + "1",
    "long attribute": "x = torch" + ".a" * 900,
    "huge literal": "x = " + "9" * 100_000,
    "huge file": "#" * 2_000_000,
    "power": "x = 10**10**10",
    "shift": "x = 1 << 10**12",
    "repetition": "x = 'a' * 10**12",
    "squaring": "x = 3\nwhile True:\n    x *= x",
    "doubling": "x = [0]\nwhile True:\n    x += x",
    "shared tuples": "x = y = ()\nfor _ in range(200):\n    x, y = (x, x), (y, y)\nx == y",
    "endless loop": "while True:\n    pass",
    "recursion": "def f():\n    f()\nf()",
    "syntax": "def f(:",
    "null": "\0",
    "not UTF-8": "x = '\udcff'",
}


@pytest.mark.parametrize("case", HOSTILE)
def test_broken_or_hostile_source_gets_a_note(tmp_path, monkeypatch, case):
    monkeypatch.setattr("ffn_inspect.detect.from_code.interpreter.machine.MOST_STEPS", 50_000)
    text = source(*FOLLOWED["glu"])
    build(tmp_path, text)
    write(tmp_path, f"{text}\n{HOSTILE[case]}\n".encode(errors="surrogateescape"))
    inspection = inspect_model(tmp_path)
    assert [note for note in inspection.notes if note.startswith("the model's own code was not read: ")]
    assert {ffn.basis for ffn in inspection.layer_ffns} == {"unknown"}


def test_no_code_is_run(tmp_path):
    mark = tmp_path / "mark"
    ways = ["open({!r}, 'w')", "__import__('pathlib').Path({!r}).touch()", "import os; os.mkdir({!r})"]
    lines = [way.format(str(mark)) for way in ways]
    write(tmp_path, source(*FOLLOWED["glu"], "\n".join([*lines, f"exec({lines[0]!r})", f"eval({lines[0]!r})"])))
    assert inspect_model(tmp_path).ffns[0].basis == "code"
    assert not mark.exists()


def test_files_come_from_the_commit_once(tmp_path, hub):  # noqa: F811
    build(tmp_path, source(*FOLLOWED["glu"]))
    (tmp_path / "modeling.py").rename(tmp_path / "layers.py")
    (tmp_path / "modeling.py").write_text("from .layers import Model, Settings")
    hub.add("org/novel", tmp_path)
    assert inspect_model("org/novel").ffns[0].basis == "code"
    sent = hub.bytes_sent("layers.py")
    assert inspect_model("org/novel").ffns[0].basis == "code"
    assert hub.bytes_sent("layers.py") == sent > 0


def test_code_in_another_repository_is_said_to_be(tmp_path, hub):  # noqa: F811
    text = source(*FOLLOWED["glu"])
    write(tmp_path / "code", text)
    build(tmp_path / "weights", text, auto_map={key: f"org/code--{name}" for key, name in AUTO_MAP.items()})
    assert inspect_model(tmp_path / "weights").ffns[0].basis == "inferred"
    (tmp_path / "weights" / "modeling.py").unlink()
    assert "the model's own code was not read: it is in org/code" in inspect_model(tmp_path / "weights").notes
    hub.add("org/code", tmp_path / "code")
    hub.add("org/weights", tmp_path / "weights")
    inspection = inspect_model("org/weights")
    assert inspection.ffns[0].basis == "code"
    assert any(note.startswith("the code is that of org/code at ") for note in inspection.notes)


@pytest.mark.parametrize("model_type", ["bert", "gpt2", "gpt_oss", "t5", "llava"])
def test_transformers_types_as_own_code(model_type):
    assert code_score.score(None, model_type) == ([], [])


def test_the_stand_in_for_act2fn_is_transformers(tmp_path):
    from transformers.activations import ACT2FN

    x = torch.linspace(-15, 15, 301)
    for name in set(ACT2FN) - {"prelu", "xielu"}:
        write(tmp_path, source(*FOLLOWED["default of the config class"]), act=name)
        form = inspect_model(tmp_path).ffns[0].form
        torch.testing.assert_close(formulas.hidden(form, None, x), ACT2FN[name](x), rtol=1e-4, atol=1e-5)


sizes = st.sampled_from([1.5, 7.0, 16.0])
alphas = st.sampled_from([None, 0.5, 1.5])
limits = st.just((None, None)) | st.tuples(sizes, st.sampled_from(["before", "after"]))
forms = st.one_of(
    st.builds(Form, st.booleans(), st.sampled_from(sorted(formulas.FIXED_ACTIVATIONS))),
    st.builds(lambda limit, a, o: Form(True, "silu", *limit, a, o), limits, alphas, st.none() | sizes),
    st.builds(Form, st.booleans(), st.just("relu"), threshold=sizes),
    st.builds(lambda beta, linear: Form(True, "situ", beta=beta, linear_beta=linear), sizes, st.none() | sizes),
)


@given(forms, st.floats(-40, 40), st.floats(-40, 40))
def test_scalar_formulas_agree_with_those_for_arrays_and_are_told_apart(form, gate, up):
    def for_arrays(gate, up):
        with numpy.errstate(over="ignore"):
            return formulas.hidden(form, numpy.array([gate]) if form.gated else None, numpy.array([up]))[0]

    assert math.isclose(scalars.hidden(form, gate, up), for_arrays(gate, up), rel_tol=1e-7, abs_tol=1e-7)
    constants = [value for value in form.constants.values() if isinstance(value, float)]
    assert identify(for_arrays, form.gated, tuple(constants)) == form


@pytest.mark.parametrize(
    ("init", "after"),
    [
        ("self.bends = layer_idx == 2", "y.tanh() if self.bends else y"),
        ("self.layer_idx = layer_idx + 0", "y.tanh() if self.layer_idx == 2 else y"),
        ("self.last = nn.Tanh() if layer_idx == 2 else nn.Identity()", "self.last(y)"),
    ],
)
def test_a_layer_that_bends_its_ffn_is_not_taken_for_the_one_before(tmp_path, init, after):
    text = source(TWO, "return self.b(F.relu(self.a(x)))").replace("Ffn(config, layer_idx)", f"Ffn(config, 0); {init}")
    build(tmp_path, text.replace("return x + self.mlp(x)", f"y = self.mlp(x); return x + ({after})"))
    assert [ffn.basis == "code" for ffn in inspect_model(tmp_path).layer_ffns] == [True, True, False]
