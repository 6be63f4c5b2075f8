"""Each model here is run by torch, and what the reader says of its source has to give the same numbers."""

import math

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
from fixtures.own_source import FOLLOWED, FUSED, TWO, build, recomputed, source, write
from tools.census import code_score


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


def test_torch_from_a_helper_for_optional_dependencies(tmp_path):
    text = source(TWO, "return self.b(F.mish(self.a(x)))")
    model = build(tmp_path, text)
    write(tmp_path, text.replace("from torch import nn", "from kit import safe_import\nnn = safe_import('torch.nn')"))
    assert_read_rightly(tmp_path, model)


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
    "bias dropped": "return self.b(F.gelu(F.linear(x, self.a.weight)))",
    "bias scaled": "return self.b(F.gelu(F.linear(x, self.a.weight, 2 * self.a.bias)))",
    "bias added twice": "return self.b(F.gelu(self.a(x) + self.a.bias))",
    "integers by keyword": "return self.b(F.gelu(self.a(x)).to(dtype=torch.int8).float())",
    "integers": "return self.b(F.gelu(self.a(x)).to(torch.int8).float())",
}


@pytest.mark.parametrize("case", NOT_FOLLOWED)
def test_what_is_not_followed_is_a_doubt_that_cites_its_line(tmp_path, case):
    build(tmp_path, source(TWO, NOT_FOLLOWED[case]))
    for ffn in inspect_model(tmp_path).layer_ffns:
        assert ffn.basis != "code"
        assert "modeling.py:" in ffn.doubts[0]


@pytest.mark.parametrize(
    ("between", "spec"),
    [
        ("F.gelu(self.a(x)).cumsum(-1)", "unknown"),
        ("F.relu(self.a(x)) + self.shift", "unknown"),
        ("F.gelu(self.mix(self.a(x).T).T)", "plain:gelu"),
        ("F.gelu(self.a(x)) * (x[:, :1] > 0)", "plain:gelu"),
        ("F.gelu(F.linear(x, self.a.weight.sign()))", "plain:gelu"),
        ("kernels.activate(self.a(x))", "plain:silu"),
    ],
)
def test_a_key_names_the_activation_only_where_the_code_shows_nothing_else(tmp_path, between, spec):
    init = f"{TWO}; self.shift = nn.Parameter(torch.ones(1)); self.mix = nn.Conv1d(c.wide, c.wide, 3, groups=c.wide)"
    build(tmp_path, source(init, f"import kernels\nreturn self.b({between})"), hidden_act="silu")
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert (ffn.form.spec, ffn.basis) == (spec, "unknown" if spec == "unknown" else "inferred")
    assert not check_model(tmp_path).findings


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


def test_without_a_config_class_that_of_the_model_type_is_used(tmp_path):
    text = source(TWO + "; self.f = ACT2FN[c.hidden_act]", "return self.b(self.f(self.a(x)))")
    text = text.replace("    config_class = Settings\n", "")
    write(tmp_path, text, model_type="bert", auto_map={"AutoModel": "modeling.Model"}, size=8, wide=24, depth=2)
    assert {(ffn.basis, ffn.form.spec) for ffn in inspect_model(tmp_path).layer_ffns} == {("code", "plain:gelu")}


def test_a_convolution_over_the_input_is_explained_as_lying_outside(tmp_path):
    parts = "conv=nn.Conv2d(c.size, c.size, 3, groups=c.size, bias=False), bn=nn.BatchNorm2d(c.size)"
    init = f"{TWO}; self.conv = nn.ModuleDict(dict({parts}))"
    build(tmp_path, source(init, "return self.b(F.gelu(self.a(self.conv.bn(self.conv.conv(x)))))"))
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert (ffn.basis, ffn.form.spec, ffn.unexplained) == ("inferred", "plain:gelu", ())


def test_a_convolution_over_the_output_is_unexplained(tmp_path):
    init = f"{TWO}; self.conv = nn.Conv2d(c.size, c.size, 3, groups=c.size, bias=False)"
    build(tmp_path, source(init, "return self.conv(self.b(F.gelu(self.a(x))))"))
    assert [item.name for item in inspect_model(tmp_path).layer_ffns[0].unexplained] == ["mlp.conv.weight"]
