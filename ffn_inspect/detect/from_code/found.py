"""What reading a repository's code gives."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.catalog import Norm
from ffn_inspect.detect.evidence import Decision
from ffn_inspect.detect.from_code.projection_kinds import Composition, Preparation
from ffn_inspect.detect.names import Names, sounds_shared, without_expert
from ffn_inspect.detect.routing.rule import Routing
from ffn_inspect.forms import Form
from ffn_inspect.forms.fusion import Fused

Joining = Literal["added", "apart", "in series"]
"""An FFN takes the routed experts' input and is added to them, has an input of its own, or precedes or follows."""


class UnreadableCodeError(Exception):
    """The reading ends, for the reason in the message."""


class Size(Struct, frozen=True):
    value: int
    keys: tuple[str, ...]  # of the config, which it was computed from


class Shape(Struct, frozen=True, kw_only=True):
    """The matrices of an FFN as its constructor makes them."""

    hidden_size: Size
    width: Size
    experts: Size | None = None
    fused: Fused | None = None
    transposed: tuple[bool, bool] = (False, False)  # of up, and of down
    is_end_to_end: bool = False
    biases: tuple[str, ...] | None = ()  # `None` if they are not known
    built_at: str  # file and line


class CodeMixture(Struct, frozen=True):
    """Names within the module that holds both the router and the experts."""

    experts: str
    router: str
    shared_gate: str | None


class CodeRouter(Struct, frozen=True):
    """What is known of the router of one layer's experts."""

    rule: Decision[Routing] | None
    unread: Decision[Routing] | None
    rows: int | None
    path: str | None = None  # of the module that holds both, if the router's matrix was seen
    roles: dict[str, str] = {}  # by the names of weights within that module

    @property
    def is_seen(self) -> bool:
        """Whether the code shows any part of a router."""
        return bool(self.path or self.rule or self.unread or self.rows)


class CodeFfn(Struct, frozen=True, kw_only=True):
    """One down projection, and what comes before it. Without a `shape`, the way there could not be followed."""

    path: str
    names: Names
    shape: Shape | None
    decision: Decision[Form]
    norm: Norm | None = None
    factors: tuple[float, float] = (1.0, 1.0)  # on the outputs of gate and of up
    output_scale: float = 1.0
    compositions: tuple[Composition, ...] = ()
    preparations: tuple[tuple[str, Preparation], ...] = ()  # each with its projection's role
    feeders: tuple[str, ...] = ()  # under its path, the tensors of a norm that its input goes through
    is_in_mixture: bool = False  # it is no routed expert, and lies in the module of a layer that holds those
    joining: Joining | None = None  # if a forward that uses it and routed experts was followed
    is_matched_by_names: bool = False  # its class was found from stored tensors, so its sizes declare nothing
    may_be_absent: bool = False  # a branch that is not decided may build an FFN of another kind in its place
    has_side_step: bool = False  # such as a convolution, which blocks that are no FFN have between projections too
    has_odd_form: bool = False  # or an odd fused order, so that whatever a key names would be wrong
    has_odd_structure: bool = False  # it has other parts than gate, up and down, so their shapes say nothing of a gate
    is_channelwise: bool = False  # its odd form treats each channel alone, which makes it an FFN whatever its name
    down_sizes: tuple[int, int] | None = None  # its outputs and inputs, if there is no `shape`
    unread_router: Decision[Routing] | None = None  # what is seen of a rule that is not followed to its end
    rule: Decision[Routing] | None = None
    mixture: CodeMixture | None = None
    router_rows: int | None = None  # of the one matrix that leads to the choice of experts

    @property
    def down(self) -> str:
        return f"{self.path}.{self.names.down}".lstrip(".")

    @property
    def outline(self) -> tuple[object, ...]:
        """Equal for FFNs that differ only in the lines that build them."""
        sizes = (self.shape.hidden_size, self.shape.width, self.shape.experts) if self.shape else ()
        steps = self.factors, self.compositions, self.preparations
        return self.path, self.names, self.decision.value, steps, *(size and size.value for size in sizes)

    @property
    def is_routed(self) -> bool:
        is_one_of_several = "*" in self.path or bool(self.shape and self.shape.experts)
        return is_one_of_several and not sounds_shared(f"{self.path}.{self.names.up}")

    @property
    def router(self) -> CodeRouter:
        if not self.mixture:
            return CodeRouter(self.rule, self.unread_router, self.router_rows)
        roles = {self.mixture.router: "router"}
        if self.mixture.shared_gate:
            roles[self.mixture.shared_gate] = "shared_gate"
        path = self.path.removesuffix(self.mixture.experts).rstrip(".")
        return CodeRouter(self.rule, self.unread_router, self.router_rows, path, roles)

    @property
    def is_shared(self) -> bool:
        return self.joining == "added" or (self.is_in_mixture and self.joining != "in series")

    def doubted(self, doubts: tuple[str, ...]) -> "CodeFfn":
        if not doubts:
            return self
        decision = replace(self.decision, doubts=(*self.decision.doubts, *doubts))
        return replace(
            self, decision=decision, rule=self.rule and replace(self.rule, doubts=(*self.rule.doubts, *doubts))
        )


NOT_KNOWN = "<not known>"


class Tower(Struct, frozen=True, kw_only=True):
    """A module that a library makes from a name, so that only the catalog can describe it."""

    path: str = ""
    library: Literal["timm", "transformers", "other"]
    name: str  # timm's architecture, transformers' model type if that is known, or the other package
    arguments: dict[str, object] = {}  # as a config of timm would have them, or `NOT_KNOWN`
    built_at: str
    doubts: tuple[str, ...] = ()

    def doubted(self, doubts: tuple[str, ...]) -> "Tower":
        return replace(self, doubts=(*self.doubts, *doubts))


class Code(Struct, frozen=True):
    ffns: dict[str, CodeFfn] = {}  # by the name of the down matrix
    gaps: tuple[str, ...] = ()  # the paths of modules and matrices that may be part of an FFN, and were not followed
    not_downs: frozenset[str] = frozenset()  # matrices that the code uses in a way in which no down projection is used
    notes: tuple[str, ...] = ()
    expert_lists: frozenset[str] = frozenset()  # the paths of stored lists of experts that have no usual name
    networks: frozenset[str] = frozenset()  # what precedes the numbers of experts that are whole networks, or alone
    towers: tuple[Tower, ...] = ()
    has_tied_ffns: bool = False  # several layers use one, which a checkpoint may hold only once
    uses_peft: bool = False  # the constructor adds adapters, which changes the names of tensors

    @property
    def routers(self) -> dict[str, CodeRouter]:
        """By the path of the routed experts."""
        return {without_expert(ffn.path): ffn.router for ffn in self.ffns.values() if ffn.is_routed}
