"""What llama.cpp computes for each GGUF architecture. The rows of `llama_cpp.json` were read from its source.

A file stores no activation and only parts of a routing rule, so the architecture's graph decides the rest.
"""

# ruff: noqa: RUF012 - msgspec copies empty defaults

from typing import Literal

from ffn_inspect.detect.catalog import Row, measured, measured_rows
from ffn_inspect.detect.routing.rule import Routing
from ffn_inspect.forms import Clamp

_FILE = "llama_cpp.json"


class Graph(Row, frozen=True, kw_only=True):
    file: str  # in llama.cpp's `src/models`, without `.cpp`
    ran: str | None = None  # the build whose outputs `fixtures/gguf` holds for it
    twin: str | None = None  # the model type of transformers that `verify` compares with
    expert_twin: str | None = None  # where its mixtures have another
    activation: str = "silu"
    gate: Literal["separate", "fused", "none"] = "separate"  # a fused `ffn_up` has the gate first
    constants: dict[str, float] = {}  # of `Form`
    clamp: Clamp | None = None  # set if it has a limit, which is `swiglu_clamp_exp` or `_shexp` unless a constant
    biases: bool = False  # whether it adds those that are stored
    inner_norm: bool = False  # whether `ffn_sub_norm` is an RMSNorm on h
    dense: bool = True
    shared: bool = False
    shared_gate: bool = False
    routing: Routing | None = None  # what is hard-coded, and the defaults of what it `reads`
    reads: tuple[str, ...] = ()  # the keys of the routing rule that it heeds, beside the counts of experts and groups
    selection_bias: bool = False  # whether it uses `exp_probs_b` where that is stored
    learns_selection_bias: bool = False  # its source counts that bias as a parameter, where most have a buffer
    fused_experts: bool = False  # whether it takes `ffn_gate_up_exps`
    expert_width: str = "expert_feed_forward_length"

    @property
    def source(self) -> str:
        read = f"{measured(_FILE).source}, src/models/{self.file}.cpp"
        return f"read in {read}, and confirmed by running {self.ran}" if self.ran else f"only read, in {read}"


def graph_for(architecture: str | None) -> Graph | None:
    return next(iter(measured_rows(_FILE, architecture, tuple[Graph, ...])), None)


def architectures() -> list[str]:
    return list(measured(_FILE).types)
