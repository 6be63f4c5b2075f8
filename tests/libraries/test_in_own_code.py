"""A repository's code builds FFNs and towers from libraries. The expected forms were read in their source."""

from importlib.util import find_spec

import pytest
import torch

from ffn_inspect import check_model, inspect_model
from fixtures.checkpoints import write_checkpoint
from fixtures.libraries import import_timm
from fixtures.own_source import AUTO_MAP, HEAD, TWO, build, recomputed, source, write

TIMM, VIT, DIFFUSERS = "timm.layers", "timm.models.vision_transformer", "diffusers.models.attention"
FLASH = "flash_attn.modules.mlp"
SMALL = "embed_dim=8, depth=1, num_heads=2"
LIGER = "PretrainedConfig(hidden_size=8, intermediate_size=24, hidden_act='silu')"

# The module, the call that makes a block, the FFN within that, and its form, fused order and width.
LAYERS = [
    (TIMM, "Mlp(8, 24, act_layer=nn.Mish, bias=(True, False))", "", "plain:mish", None, 24),
    ("timm.models.layers", "Mlp(8, 24)", "", "plain:gelu", None, 24),
    (TIMM, "GluMlp(8, 48, act_layer=nn.ReLU)", "", "reglu", "up_first", 24),
    (TIMM, "SwiGLUPacked(8, 48)", "", "swiglu", "gate_first", 24),
    ("timm.layers.mlp", "SwiGLU(8, 20, align_to=8)", "", "swiglu", None, 24),
    (VIT, "Block(8, 2, 3, True, norm_layer=nn.LayerNorm)", "mlp", "plain:gelu", None, 24),
    (VIT, "Block(8, 2, act_layer=nn.SiLU, proj_bias=False)", "mlp", "plain:silu", None, 32),
    (VIT, f"VisionTransformer(8, 4, {SMALL}, act_layer='quick_gelu')", "blocks.0.mlp", "plain:quick_gelu", None, 32),
    (DIFFUSERS, "FeedForward(8)", "", "geglu:gelu", "up_first", 32),
    (DIFFUSERS, "FeedForward(8, mult=3, activation_fn='gelu', bias=False)", "", "plain:gelu", None, 24),
    (DIFFUSERS, "FeedForward(8, activation_fn='gelu-approximate')", "", "plain:gelu_tanh", None, 32),
    (DIFFUSERS, "FeedForward(8, activation_fn='geglu-approximate')", "", "plain:quick_gelu", None, 32),
    (DIFFUSERS, "FeedForward(8, activation_fn='swiglu', inner_dim=24)", "", "swiglu", "up_first", 24),
    (DIFFUSERS, "FeedForward(8, activation_fn='linear-silu', final_dropout=True)", "", "plain:silu", None, 32),
    (DIFFUSERS, "BasicTransformerBlock(8, 2, 4, ff_inner_dim=24)", "ff", "geglu:gelu", "up_first", 24),
    (FLASH, "Mlp(8, activation=F.relu, bias2=False)", "", "plain:relu", None, 32),
    (FLASH, "GatedMlp(8, activation=F.gelu, multiple_of=8)", "", "geglu:gelu", "up_first", 24),
    (FLASH, "GatedMlp(8, 200, activation=F.silu)", "", "swiglu", "up_first", 256),
    (FLASH, "FusedMLP(8, 24)", "", "plain:gelu_tanh", None, 24),
    ("flash_attn.modules.block", "Block(8, nn.Identity)", "mlp", "plain:gelu", None, 32),
    ("fla.modules", "GatedMLP(8, hidden_ratio=4)", "", "swiglu", None, 256),
    ("liger_kernel.transformers", f"LigerSwiGLUMLP({LIGER})", "", "swiglu", None, 24),
    ("liger_kernel.transformers.geglu", f"LigerGEGLUMLP({LIGER})", "", "geglu:gelu_tanh", None, 24),
    ("xformers.ops", "SwiGLU(8, 24)", "", "swiglu", "gate_first", 24),
    ("xformers.ops", "SwiGLU(8, 24, _pack_weights=False)", "", "swiglu", None, 24),
    ("torchvision.ops", "MLP(8, [24, 8], activation_layer=nn.GELU)", "", "plain:gelu", None, 24),
    ("whisper.model", "ResidualAttentionBlock(8, 2)", "mlp", "plain:gelu", None, 32),
    ("whisper.model", "AudioEncoder(4, 4, 8, 2, 1)", "blocks.0.mlp", "plain:gelu", None, 32),
]
NEEDING_A_GPU = ("flash_attn", "fla", "liger_kernel")


def model_with(before, *statements):
    body = "".join(f"        {statement}\n" for statement in statements)
    return f"""{HEAD}
{before}
class Model(PreTrainedModel):
    config_class = Settings
    def __init__(self, config):
        super().__init__(config)
{body}"""


def model_of(module, call):
    before = f"from {module} import {call.partition('(')[0]}"
    return model_with(before, f"self.layers = nn.ModuleList([nn.ModuleDict({{'part': {call}}})])")


def require(module):
    library = module.partition(".")[0]
    if find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    if library == "timm":
        import_timm()


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: case[1])
def test_a_layer_is_known_without_its_library(tmp_path, case):
    module, call, _, *expected = case
    write(tmp_path, model_of(module, call))
    (ffn,) = inspect_model(tmp_path).ffns
    assert [ffn.basis, ffn.form.spec, ffn.fused, ffn.intermediate_size] == ["code", *expected]


@pytest.mark.parametrize("case", [c for c in LAYERS if not c[0].startswith(NEEDING_A_GPU)], ids=lambda case: case[1])
def test_a_layer_computes_what_the_library_does(tmp_path, case):
    module, call, inner, *_ = case
    require(module)
    model, x = build(tmp_path, model_of(module, call)), 30 * torch.randn(5, 8)
    (ffn,) = inspect_model(tmp_path).layer_ffns
    assert ffn.basis == "code"
    torch.testing.assert_close(recomputed(ffn, model, x), model.layers[0].part.get_submodule(inner)(x))
    assert not check_model(tmp_path).findings


@pytest.mark.parametrize(
    ("module", "call"),
    [
        (FLASH, "GatedMlp(8, 100)"),
        (FLASH, "FusedMLP(8, activation='sqrelu')"),
        ("fla.modules", "GatedMLP(8, hidden_act='powlu')"),
        (TIMM, "Mlp(8, 24, 8, nn.GELU, 0.1)"),
        (VIT, "Block(8, 2, 4.0, True, 0.0, 0.0, 0.1, nn.ReLU)"),
        (VIT, "Block(8, 2, mlp_layer=partial(nn.Linear))"),
        ("timm.models.beit", "Block(8, 2)"),
    ],
)
def test_what_releases_differ_in_or_is_not_described_is_not_code(tmp_path, module, call):
    write(tmp_path, model_of(module, call))
    assert not [ffn for ffn in inspect_model(tmp_path).ffns if ffn.basis == "code"]


THREE = "self.a, self.c, self.b = nn.Linear(8, 24), nn.Linear(8, 24), nn.Linear(24, 8)"


@pytest.mark.parametrize(
    ("before", "result", "spec"),
    [
        (
            "from fla.modules.activations import ACT2FN",
            "self.b(ACT2FN['gelu'](self.c(x)) * self.a(x))",
            "geglu:gelu_tanh",
        ),
        (
            "from fla.modules.activations import swiglu_linear",
            "swiglu_linear(self.c(x), self.a(x), self.b.weight, self.b.bias)",
            "swiglu",
        ),
        (
            "import xformers.ops as ops",
            "ops.swiglu(x, self.c.weight, self.c.bias, self.a.weight, self.a.bias, self.b.weight, self.b.bias)",
            "swiglu",
        ),
        (
            "from diffusers.models.activations import get_activation",
            "self.b(get_activation('Swish')(self.c(x)) * self.a(x))",
            "swiglu",
        ),
    ],
)
def test_functions_of_libraries(tmp_path, before, result, spec):
    build(tmp_path, source(THREE, f"return {result}"))
    write(tmp_path, source(THREE, f"return {result}", before))
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert (ffn.basis, ffn.form.spec, ffn.gate.weight.name) == ("code", spec, "layers.0.mlp.c.weight")


def test_rearrange_as_a_layer(tmp_path):
    require("einops")
    init = "self.a, self.b = nn.Linear(8, 48), nn.Linear(24, 8); self.r = Rearrange('... (d two) -> two ... d', two=2)"
    forward = "g, u = self.r(self.a(x))\nreturn self.b(F.silu(g) * u)"
    model, x = build(tmp_path, source(init, forward, "from einops.layers.torch import Rearrange")), torch.randn(5, 8)
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert ffn.basis == "code"
    torch.testing.assert_close(recomputed(ffn, model, x), model.layers[0].mlp(x))


@pytest.mark.parametrize(
    ("forward", "basis"),
    [
        ("return self.b(rearrange(self.a(rearrange(x, '(b s) d -> b s d', b=2)).relu(), 'b s d -> (b s) d'))", "code"),
        ("return einsum(self.a(x).relu(), self.b.weight, 'token wide, size wide -> token size') + self.b.bias", "code"),
        ("return self.b(rearrange(self.a(x).relu(), 't (a b) -> t (b a)', a=3))", "inferred"),
    ],
)
def test_einops_is_followed_unless_it_moves_channels(tmp_path, forward, basis):
    require("einops")
    model, x = build(tmp_path, source(TWO, forward, "from einops import einsum, rearrange")), torch.randn(6, 8)
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert ffn.basis == basis
    assert torch.allclose(recomputed(ffn, model, x), model.layers[0].mlp(x), atol=1e-5) == (basis == "code")


def tower(name="vit_tiny_patch16_224", arguments=""):
    return f"self.tower = timm.create_model('{name}', embed_dim=12, depth=2, num_heads=1, img_size=32, {arguments})"


def with_tensors(folder, text, block="tower.blocks.{}.mlp"):
    shapes = {"fc1.weight": (48, 12), "fc1.bias": (48,), "fc2.weight": (12, 48), "fc2.bias": (12,)}
    tensors = {f"{block.format(layer)}.{name}": ("F32", shape) for layer in range(2) for name, shape in shapes.items()}
    write_checkpoint(folder, {"model_type": "novel", "auto_map": AUTO_MAP}, tensors)
    write(folder, text)
    return {(ffn.form.spec, ffn.basis) for ffn in inspect_model(folder).layer_ffns}


GELU, DOUBTED, UNKNOWN = ("plain:gelu", "code"), ("plain:gelu", "inferred"), ("unknown", "unknown")
EACH = "for block in self.tower.blocks: "


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ([tower("vit_tiny_patch16_224.augreg_in21k", "pretrained=False, act_layer=None") + ".eval()"], GELU),
        ([tower("vit_base_patch32_clip_quickgelu_224")], ("plain:quick_gelu", "code")),
        ([tower(arguments="act_layer=nn.SiLU")], ("plain:silu", "code")),
        ([tower(), "self.tower.blocks = self.tower.blocks[:-1]", "self.tower.head = nn.Identity()"], GELU),
        ([tower(), "for p in self.tower.parameters(): p.requires_grad = False"], GELU),
        ([tower(arguments="novelty=3")], DOUBTED),
        ([tower(), EACH + "block.mlp.act = nn.ReLU()"], DOUBTED),
        ([tower(), EACH + "block.mlp.act.approximate = 'tanh'"], DOUBTED),
        ([tower(), EACH + "setattr(block.mlp, os.environ['NAME'], os.other())"], DOUBTED),
        ([tower(), "self.tower.blocks[0] = os.other()"], DOUBTED),
        ([tower(), "self.tower.apply(os.other)"], DOUBTED),
        ([tower(), "for module in self.modules(): module.act = nn.ReLU()"], DOUBTED),
        (["timm.layers.Mlp.forward = lambda self, x: x", tower()], DOUBTED),
        (["timm.models.vision_transformer.Mlp = Model", tower()], DOUBTED),
        ([tower(arguments="act_layer=os.environ['ACT']")], UNKNOWN),
        ([tower(arguments="act_layer=partial(nn.GELU, approximate='tanh')")], UNKNOWN),
        ([tower(arguments="mlp_layer=Model")], UNKNOWN),
        ([tower(arguments="**os.environ")], UNKNOWN),
        ([tower("no_such_architecture")], UNKNOWN),
    ],
)
def test_a_tower_of_timm_is_answered_from_the_catalog(tmp_path, statements, expected):
    assert with_tensors(tmp_path, model_with("import os, timm", *statements)) == {expected}


@pytest.mark.parametrize("name", ["vit_base_patch32_clip_quickgelu_224", "eva02_tiny_patch14_224"])
def test_a_tower_computes_what_timm_does(tmp_path, name):
    require("timm")
    model, x = build(tmp_path, model_with("import timm", tower(name))), 30 * torch.randn(5, 12)
    for ffn, block in zip(inspect_model(tmp_path).layer_ffns, model.tower.blocks, strict=True):
        assert ffn.basis == "code"
        torch.testing.assert_close(recomputed(ffn, model, x), block.mlp(x))
    assert not check_model(tmp_path).findings


def test_a_name_that_the_repository_registers_is_its_own_function(tmp_path):
    registering = """
import timm
from timm.models.registry import register_model
@register_model
def vit_tiny_patch16_224(pretrained=False, **named):
    return timm.models.VisionTransformer(act_layer=nn.Mish, **named)
"""
    assert with_tensors(tmp_path, model_with(registering, tower())) == {("plain:mish", "code")}


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("CLIPVisionModel.from_pretrained('org/name')", ("plain:quick_gelu", "inferred")),
        ("SiglipVisionModel(SiglipVisionConfig.from_pretrained('org/name'))", ("plain:gelu_tanh", "inferred")),
        ("CLIPVisionModel.from_pretrained('org/name', hidden_act=os.other())", UNKNOWN),
    ],
)
def test_a_tower_with_its_config_elsewhere_gets_its_default_and_a_doubt(tmp_path, call, expected):
    before = "import os\nfrom transformers import CLIPVisionModel, SiglipVisionConfig, SiglipVisionModel"
    text = model_with(before, f"self.tower = {call}")
    assert with_tensors(tmp_path, text, "tower.vision_model.encoder.layers.{}.mlp") == {expected}
