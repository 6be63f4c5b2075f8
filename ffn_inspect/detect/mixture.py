"""What surrounds the experts of a mixture-of-experts layer: the router's rule, and the weights that serve it."""

from typing import Literal

from msgspec import Struct

from ffn_inspect.checkpoint.tensors import Weight

Score = Literal["softmax", "sigmoid", "sqrt_softplus"]


class Routing(Struct, frozen=True, kw_only=True):
    """How logits become chosen experts and their weights. A `score` of `None` means that the rule is not known."""

    score: Score | None
    top_k: int | None
    selection_bias: bool = False  # added to the scores to choose, never to weigh
    groups: int = 1
    groups_kept: int = 1
    group_score: Literal["max", "top2_sum"] = "max"
    renormalize: bool = False
    scale: float = 1.0
    hashed: bool = False  # the token id picks the experts
    weighs_input: bool = False  # the weight multiplies an expert's input, not its output

    @property
    def text(self) -> str:
        """`sigmoid, top 8 with selection bias, renormalised, × 2.5`"""
        choice = f"{self.top_k or '?'} by token id" if self.hashed else f"top {self.top_k or '?'}"
        if self.score is None:
            return f"{choice}, rule unknown"
        choice += f" from {self.groups_kept} of {self.groups} groups" * (self.groups_kept < self.groups)
        choice += " with selection bias" * self.selection_bias
        optional = {"renormalised": self.renormalize, f"× {self.scale:g}": self.scale != 1}
        optional["weighing the input"] = self.weighs_input
        return ", ".join([self.score.replace("_", "-"), choice, *filter(optional.get, optional)])


class Mixture(Struct, frozen=True, kw_only=True):
    """One MoE layer. Its experts are the routed and shared blocks of the same stack and layer."""

    stack: str
    layer: int
    path: str  # of the module that holds router and experts, such as `model.layers.3.mlp`
    routing: Routing
    basis: Literal["catalog", "inferred", "unknown"]
    evidence: tuple[str, ...] = ()
    # By role: router, router_bias, selection_bias, hash_table, shared_gate, latent_down, latent_norm, latent_up.
    # Any other weight of the module that belongs to no expert is here under its own name.
    weights: dict[str, Weight] = {}
    obstacle: str | None = None  # why the whole layer cannot be recomputed from these values, if it cannot
