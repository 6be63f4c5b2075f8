"""The source files that the reader may parse: the repository's, an installed transformers', and our stand-ins."""

import ast
import pkgutil
import re
from functools import cache, cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct

from ffn_inspect.detect.from_code.documents import Documents
from ffn_inspect.detect.from_code.found import UnreadableCodeError
from ffn_inspect.detect.from_code.parsing import statements_of
from ffn_inspect.sources.source import Source
from ffn_inspect.wording import printable, short_bytes

OWN = "<repository>"  # the package that a repository's files make up
LARGEST_FILE = 1_000_000
MOST_BYTES = 3_000_000
MOST_FILES = 64

_LARGE_PACKAGE = re.compile(r"transformers(\.models(\.\w+)?)?")
_STAND_IN = "<stand-in>"
# By their paths, the names that have a stand-in among those for Python's library.
_OF_PYTHON = {
    "argparse.Namespace": "Namespace",
    "types.SimpleNamespace": "Namespace",
    "builtins.dict": "Dict",
    "easydict.EasyDict": "AttrDict",
    "attrdict.AttrDict": "AttrDict",
    "addict.Dict": "AttrDict",
    "typing.NamedTuple": "NamedTuple",
    "typing.Optional": "Optional",
    "typing.Union": "Union",
    "typing.get_args": "get_args",
    "typing.get_origin": "get_origin",
    "collections.namedtuple": "namedtuple",
    "dataclasses.asdict": "asdict",
    "dataclasses.replace": "replace",
    "functools.cache": "cache",
    "functools.lru_cache": "lru_cache",
    "functools.partialmethod": "partialmethod",
    "functools.reduce": "reduce",
    "inspect.signature": "signature",
    "itertools.accumulate": "accumulate",
    "itertools.chain": "chain",
    "itertools.pairwise": "pairwise",
    "math.prod": "prod",
    "itertools.repeat": "repeat",
    "operator.mul": "mul",
    "operator.add": "add",
    "peft.LoraConfig": "LoraConfig",
}
# By package, the paths within it that have a stand-in. That lies in the package's file, under the path's last word.
_OF_LIBRARIES = {
    "diffusers": (
        r"models\.(attention|activations)\.(GELU|GEGLU|ApproximateGELU|SwiGLU|LinearActivation|get_activation)",
        r"models\.attention\.(FeedForward|BasicTransformerBlock)",
        r"models\.lora\.LoRACompatibleLinear",
        r"utils(\.torch_utils)?\.maybe_allow_in_graph",
    ),
    "einops": (r"layers\.torch\.Rearrange",),
    "fla": (
        r"modules\.activations\.(ACT2FN|sigmoid|swish|sqrelu|fast_gelu_impl|swiglu|swiglu_linear)",
        r"modules(\.mlp)?\.(GatedMLP|SwiGLULinear)",
    ),
    "flash_attn": (
        r"ops\.activations\.(swiglu|gelu_fwd|fast_gelu_impl|sqrelu_fwd)",
        r"ops\.fused_dense\.(FusedDense|FusedMLP)",
        r"modules\.(mlp\.(Mlp|GatedMlp|FusedMLP)|block\.Block)",
    ),
    "funasr": (
        r"models\.(sanm\.encoder\.SANMEncoder|transformer\.positionwise_feed_forward\.PositionwiseFeedForward)",
    ),
    "liger_kernel": (
        r"ops(\.swiglu|\.geglu)?\.Liger(SiLU|GELU)MulFunction",
        r"transformers(\.swiglu|\.geglu)?\.Liger(SwiGLU|GEGLU)MLP",
    ),
    "timm": (
        r"(models\.(_?factory\.|_?registry\.)?)?(create_model|register_model)",
        r"(models\.)?layers\.(\w+\.)?(Mlp|ConvMlp|GluMlp|SwiGLU|SwiGLUPacked|DropPath|GELUTanh|QuickGELU|to_2tuple)",
        r"models\.(vision_transformer\.(Mlp|DropPath|Block|VisionTransformer)|VisionTransformer)",
    ),
    "torchvision": (r"ops(\.misc)?\.MLP",),
    "triton": (
        r"jit|autotune|heuristics",
        r"language\.(load|store|program_id|arange|cast)",
        r"language\.(math\.|(extra\.(cuda\.)?)?libdevice\.)?(sigmoid|exp|erf|tanh|sqrt|abs|maximum|minimum|clamp|where)",
    ),
    "whisper": (r"model\.(Linear|ResidualAttentionBlock|AudioEncoder)",),
    "xformers": (r"ops(\.swiglu_op)?\.(SwiGLU|swiglu)",),
}


class File(Struct, frozen=True):
    name: str | None  # `None` for a stand-in
    package: str
    body: list[ast.stmt]


@lru_cache(maxsize=1024)
def stand_in_for(path: str) -> tuple[str, str] | None:
    """The module and the name that would stand in for a name in a library."""
    if path in _OF_PYTHON:
        return f"{_STAND_IN}.python", _OF_PYTHON[path]
    package, name = path.partition(".")[0], path.rpartition(".")[2]
    if package in ("torch", "transformers"):
        is_a_module = path in (package, "torch.utils.checkpoint") or path.endswith("_checkpoint.checkpoint_wrapper")
        return None if is_a_module or name.startswith("_") else (f"{_STAND_IN}.{package}", name)
    within = path.removeprefix(f"{package}.")
    patterns = _OF_LIBRARIES.get(package, ())
    return (f"{_STAND_IN}.{package}", name) if any(re.fullmatch(pattern, within) for pattern in patterns) else None


class Files:
    def __init__(self, source: Source, documents: Documents) -> None:
        self._source, self.documents = source, documents
        self._parsed: dict[str, File | None] = {}
        self._sizes: list[int] = []

    def has_own(self, path: str) -> bool:
        """Whether a dotted path leads into a file of the repository."""
        words = path.split(".")
        if f"{words[0]}/" not in self._top_level:
            return self._source.exists(f"{words[0]}.py")
        modules = ("/".join(words[:count]) for count in range(1, len(words) + 1))
        return any(self._source.exists(f"{module}{end}") for module in modules for end in (".py", "/__init__.py"))

    @cached_property
    def _top_level(self) -> frozenset[str]:
        return frozenset(self._source.list_files())

    def module_defining(self, module: str, name: str) -> str:
        """transformers exports its models' classes from packages that are too large to read."""
        is_package = _LARGE_PACKAGE.fullmatch(module)
        return (is_package and name[:1].isupper() and _module_of_class(name)) or module

    def class_of_type(self, mapping: str, model_type: str) -> str | None:
        name = _auto_mapping(f"{mapping}_MAPPING_NAMES").get(model_type)
        return name and f"transformers.{name}"

    def parsed(self, module: str) -> File | None:
        """`None` if there is no such file."""
        if module not in self._parsed:
            self._parsed[module] = self._load(module)
        return self._parsed[module]

    def _load(self, module: str) -> File | None:
        top, *words = module.split(".")
        package = module.rpartition(".")[0]
        if top == _STAND_IN:
            return File(None, "", _stand_in(words[0]))
        if top == OWN:
            for file, its_package in (("/".join(words) + ".py", package), ("/".join([*words, "__init__.py"]), module)):
                if self._source.exists(file):
                    content, size = self._source.peek(file, 0, LARGEST_FILE)
                    parsed = File(printable(file), its_package, self._parse(printable(file), content, size))
                    self._source.keep(file)
                    return parsed
        elif re.fullmatch(r"transformers\.models\.(?!auto\.)\w+\.(modeling|configuration)_\w+", module):
            file = "/".join(words) + ".py"
            if content := _installed(file):
                return File(f"transformers/{file}", package, self._parse(file, content, len(content)))
        return None

    def _parse(self, name: str, content: bytes, size: int) -> list[ast.stmt]:
        self._sizes.append(size)
        if size > LARGEST_FILE:
            raise UnreadableCodeError(f"{name} is {short_bytes(size)}; the limit is {short_bytes(LARGEST_FILE)}")
        if len(self._sizes) > MOST_FILES or sum(self._sizes) > MOST_BYTES:
            raise UnreadableCodeError(f"it is more than {MOST_FILES} files or {short_bytes(MOST_BYTES)}")
        try:
            # Decoded here, as a coding line would have Python load the codec that the file names.
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise UnreadableCodeError(f"{name} is not UTF-8") from None
        return statements_of(name, text)


@cache
def _stand_in(name: str) -> list[ast.stmt]:
    return ast.parse(pkgutil.get_data(__package__, f"stand_ins/{name}.txt") or b"").body


@cache
def _transformers_folder() -> Path | None:
    spec = find_spec("transformers")
    return Path(spec.origin).parent if spec and spec.origin else None


def _installed(file: str) -> bytes:
    folder = _transformers_folder()
    try:
        return (folder / file).read_bytes() if folder else b""
    except OSError:
        return b""


@cache
def _auto_mapping(name: str) -> dict[str, str]:
    """One of transformers' tables by model type. A search costs far less than parsing them."""
    for file in ("auto_mappings.py", "configuration_auto.py", "modeling_auto.py"):
        table = _installed(f"models/auto/{file}").decode().partition(f"\n{name} = ")[2].partition("\n)")[0]
        if table:
            return dict(re.findall(r'\(\s*"([\w-]+)",\s*\(?"(\w+)"', table))
    return {}


@cache
def _module_of_class(name: str) -> str | None:
    """A model's classes begin as its config class does, and lie in the folder of its type."""
    folder = _transformers_folder()
    stems = {
        kind: config.removesuffix("Config").lower() for kind, config in _auto_mapping("CONFIG_MAPPING_NAMES").items()
    }
    kinds = sorted((kind for kind in stems if name.lower().startswith(stems[kind])), key=lambda k: -len(stems[k]))
    for kind in kinds if folder else ():
        package = _auto_mapping("SPECIAL_MODEL_TYPE_TO_MODULE_NAME").get(kind, kind.replace("-", "_"))
        pattern = "configuration_*.py" if name.endswith("Config") else "modeling_*.py"
        for file in sorted(Path(str(folder), "models", package).glob(pattern)):
            if f"\nclass {name}(".encode() in file.read_bytes():
                return f"transformers.models.{package}.{file.stem}"
    return None
