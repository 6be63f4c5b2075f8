"""Python that constructors are written in. Each case is also run, and the reader must agree with what it does."""

import pytest
import torch
from safetensors.torch import save_file

from ffn_inspect import inspect_model
from fixtures.own_source import TWO, build, recomputed, source, write

IMPORTS = """
import collections, contextlib, dataclasses, enum, functools, inspect, itertools, operator, types, typing
import numpy as np
"""
DOT_DICT = """
class Dots(dict):
    __getattr__ = dict.get
    __setattr__ = dict.__setitem__
"""
OWN_DICT = """
class Dots(collections.OrderedDict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name)
"""
DATACLASSES = """
@partial(dataclasses.dataclass, frozen=True)
class Inner:
    act: str = "relu"
@partial(dataclasses.dataclass, frozen=True)
class Outer:
    inner: Inner = None
    def __post_init__(self):
        for field in dataclasses.fields(self):
            if isinstance(getattr(self, field.name), dict):
                object.__setattr__(self, field.name, field.type(**getattr(self, field.name)))
"""
OPTIONAL_FIELD = """
from dataclasses import fields
from typing import Optional, Union, get_args, get_origin
@dataclasses.dataclass
class Block:
    names: Optional[list[str]] = None
    inner: Optional[Inner] = None
def dataclass_in(kind):
    return next(filter(dataclasses.is_dataclass, get_args(kind))) if get_origin(kind) is Union else kind
"""
CHOOSE = "def choose(act='relu', *, other=1):\n    return act"
PAIR = "class Pair(typing.NamedTuple):\n    first: str\n    second: str = 'silu'"
ENUM = "class A(enum.Enum):\n    first = 'a'\n    zero = 0"
MANAGER = """
class Changed:
    def __init__(self, c): self.c = c
    def __enter__(self): self.old, self.c.act = self.c.act, "silu"
    def __exit__(self, *error): self.c.act = self.old
"""
HOOKS = """
class Hooked:
    def __setattr__(self, name, value): super().__setattr__(name, value + "lu")
    def __getattribute__(self, name): return object.__getattribute__(self, "a" if name == "alias" else name)
    def __bool__(self): return False
class Cached:
    @functools.cached_property
    def table(self): return {"a": "relu"}
"""
REGISTRY = """
class Base:
    known = {}
    def __init_subclass__(cls, act): cls.known[cls.__name__] = act
class Part(Base, act="silu"): pass
"""
FIELDS = """
@dataclasses.dataclass
class D:
    count: typing.ClassVar[int] = 1
    words: list = dataclasses.field(default_factory=list, init=False)
    act: str = "relu"
"""
CACHED = "@functools.lru_cache(maxsize=None)\ndef table(key):\n    return {'act': 'relu'}"
# What is defined first, and statements that set `name` to "silu".
CHOICES = {
    "dict with attributes": (DOT_DICT, "d = Dots(act='relu'); d.act = 'silu'; name = d.absent or d.get('act', 'tanh')"),
    "dict as arguments": (DOT_DICT + CHOOSE, "d = Dots({'act': 'silu', 'x': 1}); d.pop('x'); name = choose(**d)"),
    "dict of a config": (DOT_DICT, "d = Dots(c.to_dict()); name = 'silu' if isinstance(d, dict) and d.size else ''"),
    "own __getattr__": (OWN_DICT, "d = Dots(); d['a'] = 'silu'; name = getattr(d, 'b', d.a)"),
    "dicts joined": ("", "d = {'a': 'relu'}; e = d; e |= {'a': 'silu'}; name = d['a']"),
    "nested dataclasses": (DATACLASSES, "name = Outer(inner={'act': 'silu'}).inner.act"),
    "optional field": (DATACLASSES + OPTIONAL_FIELD, "name = dataclass_in(fields(Block)[1].type)('silu').act"),
    "asdict": (DATACLASSES, "name = dataclasses.asdict(Outer(Inner('silu')))['inner']['act']"),
    "replace": (DATACLASSES, "name = dataclasses.replace(Inner(), act='silu').act"),
    "namedtuple": ("", "_, name = collections.namedtuple('T', 'a, b', defaults=['silu'])('relu')"),
    "NamedTuple": (PAIR, "name = Pair('relu')._replace(first='tanh')[1]"),
    "signature": (CHOOSE, "d = dict(act='silu', x=1); p = inspect.signature(choose).parameters\n"
                  "name = choose(**{k: v for k, v in d.items() if k in p})"),
    "eval": (CHOOSE, "name = eval('{}(act={x})'.format(choose.__name__, x='\"silu\"'))"),
    "globals": (CHOOSE, "name = globals()['cho%s' % 'ose']('silu')"),
    "partialmethod": ("class A:\n    f = functools.partialmethod(lambda _, a, b: a + b, 'si')", "name = A().f('lu')"),
    "enum": (ENUM, "name = 'silu' if A('a') is A['first'] and A.first != 'a' and A.zero else 'relu'"),
    "enum of strings": ("class A(str, enum.Enum):\n    x = 'gelu'", "name = 'silu' if A(c.act[:4]) is A.x else ''"),
    "next": ("", "words = iter(['relu', 'silu']); next(words); name = next(word for word in words)"),
    "handler": ("", "name = 'relu'\ntry:\n    name = 'silu'\n    {}['a']\nexcept KeyError:\n    pass"),
    "with": (MANAGER, "with Changed(c):\n    name = c.act\nname = name if c.act != name else 'relu'"),
    "__setattr__": (HOOKS, "h = Hooked(); h.a = 'si'; name = h.a"),
    "__getattribute__": (HOOKS, "h = Hooked(); h.a = 'si'; name = getattr(h, 'b', h.alias)"),
    "__bool__": (HOOKS, "name = 'relu' if Hooked() else 'silu'"),
    "__class__": ("class A: x = 'relu'\nclass B: x = 'silu'", "a = A(); a.__class__ = B; name = a.x"),
    "__init_subclass__": (REGISTRY, "name = Base.known.get('Part', 'relu')"),
    "cached_property": (HOOKS, "h = Cached(); h.table['a'] = 'silu'; name = h.table['a']"),
    "walrus": ("", "name = 'relu'; [name := word for word in ['silu']]"),
    "fields": (FIELDS, "D().words.append('relu'); d = D('silu'); name = (d.words or [d.act])[0]"),
    "reduce": ("", "name = 'silu' if functools.reduce(operator.mul, [2, 3]) == math.prod((6,)) else 'relu'"),
    "itertools": ("", "name = ['relu', 'silu'][list(itertools.accumulate(itertools.chain([3], [-2])))[-1]]"),
    "filter": ("", "name = list(filter(lambda word: 's' in word, ['relu', 'silu']))[0]"),
    "type": ("", "name = 'silu' if type(c.size) in (int, float) and type(True) is not int else 'relu'"),
    "issubclass": ("", "name = 'silu' if issubclass(nn.GELU, nn.Module) else 'relu'"),
    "function of torch": ("", "name = 'relu' if isinstance(F.gelu, str) or F.gelu in (F.relu, F.silu) else 'silu'"),
    "late generator": ("", "w = 'relu'; xs = [1]; g = (w for _ in xs); w = 'silu'; xs = []; name = list(g)[0]"),
    "late map": ("", "w = 'relu'; g = map(lambda _: w, [1]); w = 'silu'; name = list(g)[0]"),
    "lru_cache": (CACHED, "table('a')['act'] = 'silu'; table('b')['act'] = 'tanh'; name = table('a')['act']"),
    "assert": ("", "words = ['silu', 'relu']; assert words.pop() and (name := words[-1])"),
    "method of torch": ("", "name = 'silu' if hasattr(self, 'parameters') and hasattr(self.a, 'reset_parameters') "
                        "and not hasattr(self, 'reset_parameters') else 'relu'"),
    "array": ("", "a = np.linspace(0, 1, 3); middles = (a[:-1] + a[1:]) / 2; name = 'silu'"),
}  # fmt: skip
FORWARD = "return self.b(self.f(self.a(x)))"


def read_and_run(folder, text):
    model = build(folder, text)
    ffn, x = inspect_model(folder).layer_ffns[0], torch.randn(5, 8)
    if ffn.basis == "code":
        torch.testing.assert_close(recomputed(ffn, model, x), model.layers[0].mlp(x))
    return ffn


@pytest.mark.parametrize("case", CHOICES)
def test_a_choice_of_activation_is_followed(tmp_path, case):
    before, init = CHOICES[case]
    ffn = read_and_run(tmp_path, source(f"{TWO}\n{init}\nself.f = ACT2FN[name]", FORWARD, IMPORTS + before))
    assert (ffn.basis, ffn.form.activation) == ("code", "silu")


@pytest.mark.parametrize(
    "init",
    [
        "name = 'silu' if len(np.linspace(0, 1, 3) * 2) == 3 else 'relu'",
        "d = Dots(act='relu'); d['ACT'.casefold()] = 'silu'; name = d.act",
        "d = Dots(); d['ACT'.casefold()] = 'silu'; name = d.get('act', 'relu')",
        "d = types.SimpleNamespace(); setattr(d, 'ACT'.casefold(), 'silu'); name = getattr(d, 'act', 'relu')",
        "name = getattr(Settings(**eval('dict(choice=\"SILU\")'.casefold())), 'choice', 'relu')",
        "d = {'a': 'silu', 'b': 'relu'}; d.popitem(); name = list(d.values())[-1]",
        "d = ['relu']; operator.setitem(d, 0, 'silu'); name = d[0]",
        "d = e = {1}; e |= {2}; name = 'silu' if 2 in d else 'relu'",
        "try:\n    c.absent; name = 'relu'\nexcept AttributeError:\n    name = 'silu'",
        "try:\n    assert c.size == 3; name = 'relu'\nexcept AssertionError:\n    name = 'silu'",
        "try:\n    name = (lambda: 'relu')(new=1)\nexcept TypeError:\n    name = 'silu'",
        "def words():\n    yield 1\nname = 'relu' if words() is None else 'silu'",
        "class M(type):\n    def __init__(cls, *a): cls.x = 'silu'\nclass B(metaclass=M): x = 'relu'\nname = B.x",
        "class A:\n    __x = 'silu'\n    def x(s): return s.__x\nclass B(A): __x = 'relu'\nname = B().x()",
        "d = {'a': 'relu'}; words = d.values(); d['a'] = 'silu'; name = list(words)[0]",
        "g = (word for word in ['relu']); list(g); name = [*g, 'silu'][0]",
        "globals()['CHOICE'] = 'silu'; name = CHOICE",
        "globals().update(CHOICE='silu'); name = CHOICE",
        "name = '{0.real}'.format(1).replace('1', 'silu')",
    ],
)
def test_what_is_not_followed_is_no_answer(tmp_path, init):
    text = source(f"{TWO}\n{init}\nself.f = ACT2FN[name]", FORWARD, f"{IMPORTS}{DOT_DICT}CHOICE = 'relu'")
    assert read_and_run(tmp_path, text).basis != "code"


def test_a_string_for_eval_is_not_run(tmp_path):
    call = f"open({str(tmp_path / 'ran')!r}, 'w')"
    write(tmp_path, source(f"{TWO}; self.f = F.relu; eval({call!r})", FORWARD))
    assert inspect_model(tmp_path).layer_ffns[0].form.activation == "relu"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "forward",
    [
        "held = {'y': self.a(x)}\nheld['y'].relu_()\nreturn self.b(held['y'])",
        "self.y = self.a(x)\nself.y.relu_()\nreturn self.b(self.y)",
    ],
)
def test_a_tensor_that_is_changed_in_place_where_it_is_held(tmp_path, forward):
    assert read_and_run(tmp_path, source(TWO, forward)).basis != "code"


def test_a_forward_that_asks_whether_it_got_a_tuple(tmp_path):
    first = "def first(y):\n    return y[0] if y.__class__.__name__ == 'tuple' or type(y) is tuple else y"
    assert read_and_run(tmp_path, source(TWO, "return self.b(first(self.a(x)).relu())", first)).basis == "code"


@pytest.mark.parametrize(
    ("change", "basis"),
    [
        ("part.on_load = lambda: None", "code"),
        ("part.f = F.relu", "inferred"),
        ("part.gradient_checkpointing = True", "code"),
        ("part.approximate = 'tanh'", "inferred"),
        ("part._modules['f'] = nn.ReLU()", "inferred"),
        ("part.register_forward_hook(print)", "inferred"),
        ("part.mlp = Ffn(config, 0)", "inferred"),
        ("exec('part.f = F.relu')", "inferred"),
    ],
)
def test_a_change_to_unknown_modules_matters_if_an_ffn_rests_on_that_name(tmp_path, change, basis):
    loop = f"        for part in list(self.layers[0].modules()):\n            {change}"
    write(tmp_path, source(f"{TWO}; self.f = nn.GELU()", FORWARD) + loop)
    assert inspect_model(tmp_path).layer_ffns[0].basis == basis


def test_a_recursion_over_unknown_values_leaves_the_ffn_readable(tmp_path):
    walk = "def walk(y):\n" + "".join(f"    if y.kind == {n}: return walk(y.part_{n})\n" for n in range(20))
    write(tmp_path, source(f"{TWO}; self.f = F.relu", f"walk(x)\n{FORWARD}", walk))
    assert inspect_model(tmp_path).layer_ffns[0].form.activation == "relu"


def test_a_tower_with_the_names_of_transformers_4(tmp_path):
    tower = """
        from transformers import CLIPVisionConfig, CLIPVisionModel
        sizes = dict(hidden_size=8, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=32)
        self.eye = CLIPVisionModel(CLIPVisionConfig(**sizes))
    """
    text = source(f"{TWO}; self.f = F.relu", FORWARD) + tower
    tensors = build(tmp_path, text).state_dict()
    renamed = {name.replace("eye.encoder", "eye.vision_model.encoder"): tensor for name, tensor in tensors.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    write(tmp_path, text + "    for layer in self.eye.vision_model.encoder.layers: layer.mlp.activation_fn = nn.Mish()")
    ffns = [ffn for ffn in inspect_model(tmp_path).layer_ffns if "vision_model" in ffn.path]
    assert [(ffn.basis, ffn.form.activation) for ffn in ffns] == [("code", "mish")] * 2


def test_nested_settings_with_attributes(tmp_path):
    init = f"{TWO}; self.f = ACT2FN[EasyDict(c.parts).blocks[1].act]"
    write(tmp_path, source(init, FORWARD, "from easydict import EasyDict"), parts={"blocks": [{}, {"act": "mish"}]})
    assert inspect_model(tmp_path).layer_ffns[0].form.activation == "mish"


def test_a_module_that_is_set_on_a_sequential_is_run_by_it(tmp_path):
    model = build(tmp_path, source(f"{TWO}; self.f = nn.Sequential(); self.f.last = nn.Tanh()", FORWARD))
    ffn, x = inspect_model(tmp_path).layer_ffns[0], torch.randn(5, 8)
    torch.testing.assert_close(recomputed(ffn, model, x), model.layers[0].mlp(x))


def test_an_initialiser_that_changes_an_activation_leaves_a_doubt(tmp_path):
    initialiser = "def initialise(module):\n    module.approximate = 'tanh'"
    build(tmp_path, source(f"{TWO}; self.f = nn.GELU(); self.apply(initialise)", FORWARD, initialiser))
    assert inspect_model(tmp_path).layer_ffns[0].basis == "inferred"


BY_POSITION = """
from transformers import GPTNeoConfig, GPTNeoModel
class Settings(GPTNeoConfig):
    def __init__(self, vocab_size=1, max_position_embeddings=1, hidden_size=1, num_layers=1, **others):
        super().__init__({}, **others)
class Model(GPTNeoModel):
    config_class = Settings
"""


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ("vocab_size, max_position_embeddings, hidden_size, num_layers", [8, 8]),
        ("vocab_size, hidden_size, max_position_embeddings, num_layers", []),
    ],
)
def test_keys_by_position_count_if_they_are_in_the_order_of_the_fields(tmp_path, arguments, sizes):
    keys = {"vocab_size": 9, "max_position_embeddings": 16, "hidden_size": 8, "num_layers": 2, "num_heads": 2}
    write(tmp_path, BY_POSITION.format(arguments), attention_types=[[["global"], 2]], **keys)
    assert [ffn.hidden_size for ffn in inspect_model(tmp_path).layer_ffns if ffn.basis == "code"] == sizes


def test_an_encoder_that_replaces_the_layers_of_its_parent_class(tmp_path):
    tower = """
        from transformers import ViTConfig, ViTModel
        class Eye(ViTModel):
            def __init__(self, sizes):
                super().__init__(sizes)
                self.encoder = nn.Module()
                sizes.size, sizes.wide = sizes.hidden_size, sizes.intermediate_size
                self.encoder.layer = nn.ModuleList([Layer(sizes, n) for n in range(2)])
        self.eye = Eye(ViTConfig(hidden_size=8, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2))
    """
    write(tmp_path, source(f"{TWO}; self.f = F.relu", FORWARD) + tower)
    assert {ffn.stack for ffn in inspect_model(tmp_path).layer_ffns} == {"layers", "eye.encoder.layer"}


def test_a_part_of_the_config_that_copies_the_sizes_is_no_second_stack(tmp_path):
    copied = {"embed_dim": 8, "depth": 3, "patch_size": 4}
    write(tmp_path, source(f"{TWO}; self.f = F.relu", FORWARD), size=8, encoder_kwargs=copied)
    assert [ffn.basis for ffn in inspect_model(tmp_path).layer_ffns] == ["code"] * 3


@pytest.mark.parametrize(("keys", "basis"), [(["mish", "relu"], "code"), (["relu", "mish"], "unknown")])
def test_the_order_of_a_parameter_dict(tmp_path, keys, basis):
    init = f"{TWO}; self.f = ACT2FN[list(nn.ParameterDict({{key: None for key in {keys}}}))[0]]"
    assert read_and_run(tmp_path, source(init, FORWARD)).basis == basis
