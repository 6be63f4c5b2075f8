"""What has been found within one module of a built model."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.from_code.found import CodeFfn, Size, Tower
from ffn_inspect.detect.from_code.interpreter.values import Instance, Term
from ffn_inspect.detect.names import is_numbered
from ffn_inspect.forms import Form


class Held(Struct, frozen=True):
    """An FFN within a module, by its parameters."""

    ffn: CodeFfn  # with its path from that module
    parameters: tuple[Term, ...]  # down is the first
    is_settled: bool = False  # the module around its own has been followed too
    around: tuple[str, ...] = ()  # the doubts about what is done to its input and output, which its `ffn` has too
    is_beside_attention: bool = False  # so it is a part of a block, and a router can only choose that whole


class Contents(Struct):
    ffns: list[Held] = []
    matrices: dict[Term, str] = {}  # the names of those that are near enough to be used by the module's owner
    loose: list[str] = []  # the matrices in no FFN, and the modules that could not be built
    not_downs: list[str] = []  # the matrices of a mixture that take its input, or its experts' output
    networks: list[str] = []  # the paths of members of lists of experts that are whole networks, or alone
    towers: list[Tower] = []
    module: Instance | None = None  # of which these are the contents
    biased: dict[Term, bool | None] = {}  # `None` if it is not known
    biases: dict[Term, Term] = {}  # of those that surely have one

    def include(self, inner: "Contents", word: str, experts: int = 0) -> None:
        """What a child holds, but for its matrices. It may stand for a number of alike experts."""
        self.ffns += [_under(word, held, experts) for held in inner.ffns]
        self.loose += [f"{word}.{path}" for path in inner.loose]
        self.not_downs += [f"{word}.{path}" for path in inner.not_downs]
        self.networks += [f"{word}.{path}" for path in inner.networks]
        self.towers += [replace(tower, path=f"{word}.{tower.path}") for tower in inner.towers]

    def unlist_lone_experts(self) -> None:
        """Once a whole layer is followed: the only member of a list is a dense FFN if no router weighs it."""
        members = Counter(held.ffn.path for held in self.ffns)  # experts that are built one by one share a path
        for at, held in enumerate(self.ffns):
            ffn = held.ffn
            if not (ffn.shape and ffn.shape.experts and ffn.shape.experts.value == 1 and ffn.path.count("*") == 1):
                continue
            if members[ffn.path] > 1:
                continue
            has_one_score = any(matrix.args[0][0] == 1 for matrix in self.unclaimed)
            if not (has_one_score or ffn.router.is_seen):
                self.networks.append(ffn.path.partition("*")[0] + "0")
                dense = replace(ffn, path=ffn.path.replace("*", "0"), shape=replace(ffn.shape, experts=None))
                self.ffns[at] = replace(held, ffn=dense, is_settled=True)

    @property
    def is_network(self) -> bool:
        """It has layers with an FFN each, or attention beside its FFN. A linear one is only a low-rank projection."""
        ffns = [held for held in self.ffns if held.ffn.decision.value != Form(False, "linear")]
        in_layers = {held.ffn.path for held in ffns if is_numbered(held.ffn.path)}
        return len(in_layers) > 1 or any(held.is_beside_attention for held in ffns)

    @property
    def unsettled(self) -> list[Held]:
        """The FFNs of which this module's forward may tell more."""
        return [held for held in self.ffns if not held.is_settled and held.parameters[0] in self.matrices]

    @property
    def unclaimed(self) -> list[Term]:
        claimed = {parameter for held in self.ffns for parameter in held.parameters}
        return [matrix for matrix in self.matrices if matrix not in claimed]


def _under(word: str, held: Held, experts: int) -> Held:
    ffn = replace(held.ffn, path=f"{word}.{held.ffn.path}".rstrip("."))
    if experts and ffn.shape:
        ffn = replace(ffn, shape=replace(ffn.shape, experts=Size(experts, ())))
    return replace(held, ffn=ffn, is_settled=held.is_settled and not experts)
