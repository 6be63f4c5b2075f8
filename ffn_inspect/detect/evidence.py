"""How we know: the typed grounds of every answer that detection gives."""

from typing import Generic, Literal, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.config import Config, quoted

Basis = Literal["catalog", "code", "inferred", "unknown"]
SURE: tuple[Basis, ...] = ("catalog", "code")  # the code that computes it has been measured or read


class Evidence(Struct, frozen=True):
    """One fact that speaks for an answer."""

    kind: Literal["shapes", "key", "ignored_key", "default", "catalog", "code", "weights"]
    text: str
    key: str | None = None  # the config key that it is about, as a dotted path


def key_evidence(config: Config, key: str) -> Evidence:
    return Evidence("key", quoted(config, key), key)


def ignored_key_evidence(config: Config, key: str) -> Evidence:
    return Evidence("ignored_key", f"{quoted(config, key)} is ignored here", key)


class _Answer(Protocol):
    @property
    def is_known(self) -> bool: ...


Answer = TypeVar("Answer", bound=_Answer)


class Decision(Struct, Generic[Answer], frozen=True):
    """A form or a routing rule, with what speaks for it and what is left open."""

    value: Answer
    evidence: tuple[Evidence, ...] = ()
    doubts: tuple[str, ...] = ()  # any of them forfeits `catalog` and `code`
    key: str | None = None  # the config key that decided it, if one did

    @property
    def basis(self) -> Basis:
        if not self.value.is_known:
            return "unknown"
        if self.doubts:
            return "inferred"
        return "code" if any(evidence.kind == "code" for evidence in self.evidence) else "catalog"


Fault = Literal["unusable", "conflicting"]


class Origin(Struct, frozen=True):
    """Where a size that the config declares comes from."""

    text: str = ""  # such as `4 × n_embd = 768`; empty if the value is not known
    keys: tuple[str, ...] = ()  # the keys that it rests on, as dotted paths, those that are left to default too
    certain: bool = False
    default: bool = False  # some key is not declared, and the model type's default stands in
    doubt: str | None = None  # why it is not known, or may be wrong
    fault: Fault | None = None  # where the config is to blame for that

    def doubted(self, doubt: str) -> "Origin":
        return replace(self, certain=False, doubt=self.doubt or doubt)


class Origins(Struct, frozen=True, kw_only=True):
    hidden_size: Origin
    intermediate_size: Origin
    layers: Origin
    biases: Origin
    experts: Origin = Origin()

    @property
    def size_keys(self) -> tuple[str, ...]:
        """The keys that the sizes and the layers rest on."""
        return (*self.hidden_size.keys, *self.intermediate_size.keys, *self.experts.keys, *self.layers.keys)
