"""Own code whose FFNs can be built and run only in spite of the rest of it."""

import json
import sys

import pytest
import torch

from ffn_inspect import check_model, verify_model
from fixtures.checkpoints import write_checkpoint
from fixtures.hub_fixture import hub  # noqa: F401

HIDDEN, WIDTH, EXPERTS = 16, 40, 4
CONFIG = {
    "model_type": "stranger",
    "auto_map": {"AutoConfig": "modeling.Config", "AutoModel": "modeling.Model"},
    "hidden_act": "silu",
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
}
ROUTED = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "norm_topk_prob": False}
SHAPES = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
DENSE = {f"layers.0.mlp.{name}.weight": shape for name, shape in SHAPES.items()}
ROUTER = {"layers.0.mlp.gate.weight": (EXPERTS, HIDDEN)}
MIXTURE = ROUTER | {
    f"layers.0.mlp.experts.{number}.{name}.weight": shape for number in range(EXPERTS) for name, shape in SHAPES.items()
}
CODE = """
import torch
import torch.nn.functional as F
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
# top

class Config(PretrainedConfig):
    model_type = "stranger"

def matrices():
    return {"gate_proj": nn.Linear(16, 40, False), "up_proj": nn.Linear(16, 40, False),
            "down_proj": nn.Linear(40, 16, False)}

class MLP(nn.Module):
    def __init__(self, config, act=F.relu):
        super().__init__()
        for name, matrix in matrices().items():
            self.add_module(name, matrix)
        self.act, self.cap = act, None
        # mlp

    def forward(self, x):
        g = self.gate_proj(x)
        if self.cap is not None:
            g = g.clamp(max=1)
        return self.down_proj(self.act(g) * self.up_proj(x))

class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        # before
        self.mlp = MLP(config, F.silu)
        # after

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        # model
        self.layers = nn.ModuleList([Layer(config)])
        self.post_init()
"""
MOE = """
class Moe(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate = nn.Linear(16, 4, False)
        self.experts = nn.ModuleList(MLP(config, F.silu) for _ in range(4))

    def forward(self, states):
        x = states.flatten(0, 1)
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for number in range(4):
            tokens, ranks = torch.where(chosen == number)
            # capacity
            total[tokens] += weights[tokens, ranks, None] * self.experts[number](x[tokens])
        return total.view_as(states)
"""


def code_with(code=CODE, **insertions):
    for mark, text in insertions.items():
        assert f"# {mark}\n" in code
        code = code.replace(f"# {mark}\n", f"{text}\n")
    return code


@pytest.fixture
def repository(tmp_path):
    def write(files, shapes=DENSE, config=CONFIG):
        generator = torch.Generator().manual_seed(0)
        tensors = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        folder = write_checkpoint(tmp_path / "repository", config, tensors)
        for name, text in (files if isinstance(files, dict) else {"modeling.py": files}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        return folder

    return write


def verified(folder, **options):
    verification = verify_model(folder, trust_remote_code=True, **options)
    said = [verdict.reason or verdict.fits for verdict in verification.blocks]
    return verification.status, " ".join(filter(None, said))


@pytest.mark.parametrize(
    "insertions",
    [
        {"before": "self.rotary = config.rope_scaling['type']"},
        {"before": "assert config._attn_implementation == 'flash_attention_2'"},
        {"top": "import absent", "before": "self.attention = absent.Attention(config.heads * 2)"},
        {"top": "try:\n    import absent\nexcept ImportError:\n    raise ImportError('install it')"},
        {"top": "from .left_out import quantize\nimport torch.dropped\ntorch.set_default_dtype(torch.bfloat16)"},
        {"model": "self.tokenizer = __import__('transformers').AutoTokenizer.from_pretrained('org/tokenizer')"},
        {"model": "self.layers_are_decoders = config.is_decoder; assert config.pad_token_id is None"},
        {"mlp": "self.act = act if torch.linspace(0, 1, 2)[1].item() == 1 else None"},
        {"top": "import sys\nif not torch.cuda.is_available(): sys.exit('no GPU')"},
        {"model": "self.tower = nn.Sequential(); self.tower.append(nn.Linear(config.dropped, 1)); self.tower.load()"},
        {"mlp": "self.gate_proj.cuda(); self.act = torch.compile(act, dynamic=True)"},
        {"top": "from absent import trunc_normal_", "mlp": "trunc_normal_(self.up_proj.weight)"},
        {"top": "from transformers.modeling_utils import Conv1D", "mlp": "assert Conv1D(2, 3).nf == 2"},
        {
            "top": "try:\n    from .kernels import silu\nexcept ImportError:\n    silu = F.silu",
            "mlp": "self.act = silu",
        },
    ],
    ids=lambda insertions: list(insertions.values())[-1][:30],
)
def test_a_failure_that_does_not_concern_the_ffn_is_passed_over(repository, insertions):
    folder = repository({"modeling.py": code_with(**insertions), "kernels.py": "from absent import silu"})
    assert verified(folder, claim="swiglu") == ("verified", "")
    assert torch.get_default_dtype() == torch.float32
    assert not [name for name in sys.modules if "absent" in name or ".ffn_inspect_" in name]
    assert not list(folder.rglob("__pycache__"))


@pytest.mark.parametrize(
    ("insertions", "reason"),
    [
        ({"mlp": "self.act = config.dropped"}, "dropped"),
        ({"mlp": "self.cap = config.dropped"}, "dropped"),
        ({"mlp": "if config.dropped: self.act = F.gelu"}, "dropped"),
        ({"mlp": "if isinstance(absent.CAP, float): self.cap = 1"}, "absent.CAP"),
        ({"mlp": "self.act = F.gelu if absent.kind == 'gelu' else act"}, "absent.kind"),
        ({"mlp": "if config.hidden_act == 'silu': raise ValueError('unsupported')"}, "unsupported"),
        ({"mlp": "steps = []; steps.append(config.dropped); self.act = nn.Sequential(*steps)"}, "dropped"),
        ({"after": "self.mlp.act = absent.gelu"}, "absent.gelu"),
        ({"after": "self.mlp.configure(config.dropped)"}, "configure"),
        ({"after": "unused = absent.patch(self)"}, "absent.patch"),
        ({"after": "self.mlp = absent.Mlp(16, 40)"}, "absent.Mlp"),
        ({"after": "MLP.forward = absent.fused"}, "absent.fused"),
        ({"mlp": "self.act = absent.Kernel.apply"}, "absent.Kernel"),
        ({"top": "import absent\nabsent.patch_activation(F)"}, "absent.patch_activation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_that_may_concern_the_ffn_leaves_it_unconfirmed(repository, insertions, reason):
    status, said = verified(repository(code_with(**{"top": "import absent"} | insertions)))
    assert status == "unconfirmed"
    assert reason in said


def test_an_ffn_whose_base_class_is_missing_is_unconfirmed(repository):
    status, said = verified(repository(code_with(top="import absent").replace("MLP(nn.Module)", "MLP(absent.Base)")))
    assert (status, "absent.Base" in said) == ("unconfirmed", True)


def test_the_ffn_gets_the_arguments_that_its_layer_gives_it(repository):
    code = code_with(before="self.rotary = config.dropped").replace("MLP(config, F.silu)", "MLP(config)")
    assert verified(repository(code), claim="swiglu") == ("mismatch", "reglu")


def test_a_config_keeps_the_defaults_of_its_parent_and_every_key(repository):
    parent = """
class Parent(PretrainedConfig):
    def __init__(self, is_smooth=True, **keys):
        self.is_smooth = is_smooth
        super().__init__(**keys)
"""
    choice = "self.act = act if getattr(config, 'is_smooth', False) and getattr(config, 'top_k', 0) == 2 else F.relu"
    code = code_with(top=parent, mlp=choice).replace("Config(PretrainedConfig)", "Config(Parent)")
    assert verified(repository(code, config=CONFIG | {"top_k": 2})) == ("verified", "")


INLINE = """
class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.qkv, self.norm = nn.Linear(16, 48), absent.Norm(16)
        for name, matrix in matrices().items():
            self.add_module(name, matrix)

    def forward(self, x, scale):
        q, k, v = self.qkv(x).split(16, -1)
        mixed = absent.attention(q, k, v)
        g, u = self.gate_proj(self.norm(x + mixed)), self.up_proj(x)
        return x + self.down_proj(F.silu(g) * u)
"""


@pytest.mark.parametrize(
    ("product", "status"),
    [
        ("F.silu(g) * u", "verified"),
        ("F.gelu(g) * u", "mismatch"),
        ("F.silu(g) * u * mixed", "unconfirmed"),
        ("F.silu(g) * self.norm(u)", "unconfirmed"),
        ("F.silu(g) * u * scale[..., :1]", "unconfirmed"),
    ],
)
def test_an_ffn_inline_in_a_block_whose_attention_cannot_run(repository, product, status):
    code = code_with(top="import absent") + INLINE.replace("F.silu(g) * u", product).replace("x + mixed", "mixed")
    shapes = {name.replace(".mlp", ""): shape for name, shape in DENSE.items()} | {"layers.0.qkv.weight": (48, 16)}
    assert verified(repository(code, shapes), claim="swiglu")[0] == status


FUNCTIONS = """
def swiglu(x, w): return w.down_proj(F.silu(w.gate_proj(x)) * w.up_proj(x))
def reglu(x, w): return w.down_proj(F.relu(w.gate_proj(x)) * w.up_proj(x))
"""


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("swiglu(x, layer.mlp)", "verified"),
        ("reglu(x, layer.mlp)", "mismatch"),
        ("swiglu(x, layer.mlp) if smooth else reglu(x, layer.mlp)", "unconfirmed"),
    ],
)
def test_an_ffn_that_is_a_function(repository, body, status):
    code = CODE.replace("MLP(config, F.silu)", "nn.ModuleDict(matrices())")
    assert (
        verified(repository(f"{code}{FUNCTIONS}def run(x, layer, smooth): return {body}"), claim="swiglu")[0] == status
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


SCRIPT = """
from dataclasses import dataclass
import torch
import torch.nn.functional as F
from torch import nn
from kernel import fp8_gemm

@dataclass
class ModelArgs:
    dtype: str = "fp8"
    n_activated_experts: int = 1

class Linear(nn.Module):
    def __init__(self, args, inputs, outputs):
        super().__init__()
        self.is_packed = args.dtype == "fp8"
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=torch.bfloat16))

    def forward(self, x):
        return fp8_gemm(x, self.weight) if self.is_packed else F.linear(x, self.weight)

class Expert(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = Linear(args, 16, 40), Linear(args, 16, 40), Linear(args, 40, 16)

    def forward(self, x, weights=1):
        return self.down_proj(weights * F.silu(self.gate_proj(x)) * self.up_proj(x))

class MoE(nn.Module):
    def __init__(self, args: ModelArgs):
        super().__init__()
        self.top_k, self.gate = args.n_activated_experts, Linear(args, 16, 4)
        self.experts = nn.ModuleList(Expert(args) for _ in range(4))

    def forward(self, states, input_ids):
        x = states.flatten(0, 1)
        weights, chosen = self.gate(x).softmax(-1).topk(self.top_k)
        total = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, ranks = torch.where(chosen == number)
            total[tokens] += expert(x[tokens], weights[tokens, ranks, None])
        return total.view_as(states)

class Transformer(nn.Module):
    def __init__(self, args: ModelArgs, tokenizer):
        super().__init__()
        self.hashes = [tokenizer.decode(n) for n in range(len(tokenizer))]
        self.layers = nn.ModuleList([nn.ModuleDict({"mlp": MoE(args)})])
"""


def test_code_in_a_subfolder_is_run_only_with_the_flag_and_at_the_weights_commit(repository, hub):  # noqa: F811
    files = {
        "inference/model.py": SCRIPT,
        "inference/kernel.py": "import absent\n@absent.jit\ndef fp8_gemm(x, w): ...",
        "inference/generate.py": "raise SystemExit",
        "inference/config.json": json.dumps({"dtype": "fp8", "n_activated_experts": 2}),
    }
    config = {key: value for key, value in (CONFIG | ROUTED).items() if key != "auto_map"}
    model = hub.add("org/stranger", repository(files, MIXTURE, config))
    assert "--trust-remote-code runs the repository's inference/model.py" in verify_model(model).blocks[0].reason
    verification = verify_model(model, trust_remote_code=True)
    commit = verification.inspection.checkpoint.revision
    assert verification.status == "verified"
    assert verification.reference == f"the repository's inference/model.py at {commit[:7]}"
    fetched = [request.path for request in hub.requests if request.origin == "hub" and ".py" in request.path]
    assert all(commit in path for path in fetched)
    assert {path.rpartition("/")[2] for path in fetched} == {"model.py", "kernel.py"}


def test_a_script_for_other_names_leaves_the_job_to_transformers(tiny, altered):
    folder = altered(tiny("llama"))
    (folder / "inference").mkdir()
    (folder / "inference/model.py").write_text(SCRIPT)
    (folder / "inference/config.json").write_text("{}")
    verification = verify_model(folder, trust_remote_code=True)
    assert (verification.status, verification.reference.split()[0]) == ("verified", "transformers")


def test_the_config_comes_from_its_own_from_pretrained(repository):
    loader = """
class Config(Config):
    @classmethod
    def from_pretrained(cls, path, **options):
        cls._set_token_in_kwargs(options)
        config = super().from_pretrained(path, **options)
        config.hidden_act = "relu"
        return config
"""
    folder = repository(code_with(mlp="self.act = getattr(F, config.hidden_act)") + loader)
    assert verified(folder, claim="swiglu") == ("mismatch", "reglu")


BY_TRANSFORMERS = "model = super().from_pretrained(path, config=config, **options); "
BY_ITSELF = "model = cls(config); assert os.path.exists(file); state = load_file(file); "
GATE, UP = "'layers.0.mlp.gate_proj.weight'", "'layers.0.mlp.up_proj.weight'"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("options['torch_dtype'] = 'auto'; " + BY_TRANSFORMERS + "model.half().eval()", "verified"),
        (BY_TRANSFORMERS + "model.layers[0].mlp.act = F.relu", "mismatch"),
        (BY_TRANSFORMERS + "model.layers[0].mlp.up_proj.weight.data.mul_(2)", "unconfirmed"),
        (
            BY_TRANSFORMERS + "m = model.layers[0].mlp; m.up_proj, m.gate_proj = m.gate_proj, m.up_proj",
            "unconfirmed",
        ),
        ("options['key_mapping'] = {'up': 'gate'}; " + BY_TRANSFORMERS, "unconfirmed"),
        (BY_ITSELF + "model.load_state_dict(state)", "verified"),
        (BY_ITSELF + f"state[{UP}] *= 2; model.load_state_dict(state)", "unconfirmed"),
        (BY_ITSELF + f"model.load_state_dict(state | {{{UP}: state[{GATE}], {GATE}: state[{UP}]}})", "unconfirmed"),
        (BY_ITSELF, "unconfirmed"),
        ("options['_fast_init'] = False; " + BY_TRANSFORMERS, "verified"),
        (BY_TRANSFORMERS + "model.generation_config = open(f'{path}/generation_config.json')", "verified"),
    ],
)
def test_the_model_comes_from_its_own_from_pretrained(repository, body, status):
    loader = f"""
    @classmethod
    def from_pretrained(cls, path, config=None, **options):
        file = f"{{path}}/model.safetensors"
        {body}
        return model
"""
    code = code_with(top="import os\nfrom safetensors.torch import load_file") + loader
    found, reason = verified(repository(code), claim="swiglu")
    assert found == status
    assert ("from_pretrained" in reason) == (status == "unconfirmed")


@pytest.mark.parametrize(("result", "status"), [("weight", "verified"), ("weight + self.lora_A", "unconfirmed")])
def test_an_adapter_is_left_out_only_if_the_code_leaves_it_out(repository, result, status):
    adapter = f"""
class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.lora_A = nn.Parameter(torch.empty(1, 40))

    def forward(self, weight):
        return {result}
"""
    register = "nn.utils.parametrize.register_parametrization(self.down_proj, 'weight', Adapter(), unsafe=True)"
    down = "layers.0.mlp.down_proj"
    shapes = {name: shape for name, shape in DENSE.items() if down not in name}
    shapes[f"{down}.parametrizations.weight.original"] = HIDDEN, WIDTH
    shapes[f"{down}.parametrizations.weight.0.lora_A"] = 1, WIDTH
    verification = verify_model(repository(code_with(mlp=register) + adapter, shapes), trust_remote_code=True)
    assert verification.status == status
    assert any("adapters are not covered" in note for note in verification.notes)


def test_a_token_shift_is_outside_the_ffn(repository):
    code = code_with(mlp="self.x_k = nn.Parameter(torch.empty(16))")
    code = code.replace("g = self.gate_proj(x)", "x = x + self.x_k * x.roll(1, -2); g = self.gate_proj(x)")
    assert verified(repository(code, DENSE | {"layers.0.mlp.x_k": (HIDDEN,)}), claim="swiglu") == ("verified", "")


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


@pytest.mark.parametrize(
    "names",
    [
        [f"experts.{role}s.{number}" for role in "abc" for number in range(2)],
        ["experts.keys", "experts.values", "experts.queries", "experts.codes"],
        ["gate_proj.u", "gate_proj.v", "up_proj.u", "up_proj.v", "down_proj.u", "down_proj.v"],
        ["table.weight"],
    ],
)
def test_tensors_that_only_its_own_code_understands_are_no_error(repository, names):
    shapes = {f"layers.0.mlp.{name}": (WIDTH + at, HIDDEN) for at, name in enumerate(names)}
    findings = check_model(repository("", shapes)).findings
    assert not [finding for finding in findings if finding.severity == "error"]


def test_a_loader_that_fails_to_change_an_ffn_confirms_nothing(repository):
    loader = f"""
    @classmethod
    def from_pretrained(cls, path, config=None, **options):
        {BY_TRANSFORMERS}model.settings = open(path + "/settings.json")
        return model
"""
    assert verified(repository(CODE + loader), claim="swiglu")[0] == "unconfirmed"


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


@pytest.mark.parametrize(("norm_width", "status"), [(HIDDEN, "verified"), (WIDTH, "unconfirmed")])
def test_the_first_of_a_sequence_may_be_the_norm_that_feeds_the_ffn(repository, norm_width, status):
    parts = "nn.LayerNorm(16), nn.Linear(16, 40, False), nn.SiLU(), nn.Linear(40, 16, False)"
    shapes = {"0.weight": (norm_width,), "0.bias": (norm_width,), "1.weight": (40, 16), "3.weight": (16, 40)}
    shapes = {f"layers.0.mlp.{name}": shape for name, shape in shapes.items()}
    assert verified(repository(code_with(after=f"self.mlp = nn.Sequential({parts})"), shapes))[0] == status


@pytest.mark.parametrize(("layers", "is_reported"), [(1, False), (2, True)])
def test_experts_that_no_usual_key_counts_are_no_missing_dense_ffn(repository, layers, is_reported):
    report = check_model(repository({}, MIXTURE, CONFIG | {"num_hidden_layers": layers}))
    assert any(finding.code == "FFN220" for finding in report.findings) == is_reported


def test_a_stand_in_that_reaches_torch_names_its_package(repository):
    code = code_with(top="from absent_kernels import shift", mlp="self.x_k = nn.Parameter(torch.empty(16))")
    code = code.replace("g = self.gate_proj(x)", "d = shift(x); return self.gate_proj(x.addcmul(d, self.x_k))")
    status, reason = verified(repository(code, DENSE | {"layers.0.mlp.x_k": (HIDDEN,)}), claim="swiglu")
    assert status == "unconfirmed"
    assert "it needs absent_kernels.shift" in reason
