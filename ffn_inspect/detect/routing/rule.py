"""What surrounds the experts of a mixture-of-experts layer: the router's rule, and the weights that serve it."""

from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.catalog.special_cases import ERNIE_MODULES, TURNED_ROUTER_ENDING
from ffn_inspect.detect.evidence import Basis, Decision, Evidence
from ffn_inspect.wording import counted

Score = Literal["softmax", "sigmoid", "sqrt_softplus", "sparsemixer", "softplus", "relu", "tanh", "linear"]
Weighting = Literal["score", "softmax", "equal", "l2_norm", "rms_norm"]
Modality = Literal["text", "image"]
MatrixStep = Literal["linear", "cosine"]
VectorStep = Literal["carried", "rms_norm", "layer_norm", "plus", "times", "times_exp", "over"]
ActivationStep = Literal["gelu", "gelu_tanh", "relu", "silu", "sigmoid", "tanh"]
NetworkStep = MatrixStep | VectorStep | ActivationStep | Literal["softmax", "l2_norm", "over_sum", "over_std"]

MATRIX_STEPS = get_args(MatrixStep)
NORM_STEPS = ("rms_norm", "layer_norm")
UNUSED = "unused."  # begins the role of a tensor that the model's code leaves alone in inference

_STEP_TITLES = {
    "carried": "+ the scaled state of the layer before, if any",
    "cosine": "linear with unit rows",
    "rms_norm": "RMSNorm",
    "layer_norm": "LayerNorm",
    "l2_norm": "L2 norm",
    "plus": "+ a stored bias",
    "times": "× a stored factor",
    "times_exp": "× exp of a stored value",
    "over": "÷ a stored temperature",
    "over_sum": "÷ the sum",
    "over_std": "÷ the standard deviation",
}
_SCORE_TITLES = {"sqrt_softplus": "sqrt-softplus", "linear": "the logits as scores"}
_WEIGHTING_TITLES = {
    "softmax": "a softmax of the winners' scores",
    "equal": "weights of 1",
    "l2_norm": "divided by their L2 norm",
    "rms_norm": "RMSNorm over all experts",
}


class Routing(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """How logits become chosen experts and their weights. A `score` of `None` means that the rule is not known."""

    score: Score | None = None
    top_k: int | None = None
    selection_bias: bool = False  # added to the scores to choose
    groups: int = 1
    groups_kept: int = 1
    group_score: Literal["max", "top2_sum"] = "max"
    renormalize: bool = False
    scale: float = 1.0  # all that multiplies the routed part alone, whether in the router or after the experts
    hashed: bool = False  # the token id picks the experts
    weighs_input: bool = False  # the weight multiplies an expert's input, not its output
    biases_logits: bool = False  # the selection bias is added to the logits instead
    weighs_bias: bool = False  # the selection bias enters the weights too
    zeroes_dropped: bool = False  # experts of dropped groups rank as 0, and so beat those that a bias pulls below it
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # c·tanh(logit/c), unless it is 0
    jitter: float = 0.0  # of sparsemixer: logits within twice this share of a winner's dilute its weight
    network: tuple[NetworkStep, ...] = ()  # what makes the logits, if not one matrix
    by_modality: bool = False  # text and image tokens each have a router and experts of their own
    # The logits after those of the stored experts. A rule has at most one of these kinds.
    zero_experts: int = 0  # choices that return their input
    skips: int = 0  # choices that return nothing
    scored_shared: int = 0  # of shared experts, which always take part and are weighed like the winners
    capacity: int | None = None  # an expert takes so many tokens of a sequence, and gives zero for later ones
    # With either of these, the number of experts varies by token, and `top_k` is its limit if there is one.
    top_p: float | None = None  # the best experts win until their scores add up to more than this
    threshold: float | None = None  # only scores above it win
    keeps_best: bool = False  # the best expert wins even if it is below the threshold
    weighting: Weighting = "score"  # what becomes of the winners' scores, ahead of `renormalize`
    guard: float = 0.0  # added to the sum, or to the mean square, that the weights are divided by
    fixed_experts: int = 0  # the last stored experts always win, and are scored among themselves; `top_k` counts them

    @property
    def spare_choices(self) -> int:
        """How many choices there are besides the stored experts."""
        return self.zero_experts + self.skips

    @property
    def spare_logits(self) -> int:
        return self.spare_choices + self.scored_shared

    @property
    def is_known(self) -> bool:
        return self.score is not None and (self.top_k is not None or self.is_variable)

    @property
    def is_variable(self) -> bool:
        """Whether tokens differ in how many experts they meet."""
        return self.top_p is not None or self.threshold is not None

    @property
    def experts_per_token(self) -> int | None:
        return None if self.is_variable else self.top_k

    @property
    def has_usual_weights(self) -> bool:
        """Whether they are the positive scores of a fixed number of winners, at most renormalised and scaled."""
        is_positive = self.score not in ("relu", "tanh", "linear")
        return is_positive and self.weighting == "score" and not (self.is_variable or self.fixed_experts or self.guard)

    @property
    def matrix_roles(self) -> list[str]:
        """In `Mixture.weights`. The first reads the router's input, and the last has a row for each logit."""
        return [f"router_{at}" for at, step in enumerate(self.network) if step in MATRIX_STEPS] or ["router"]

    @property
    def network_roles(self) -> list[str]:
        """Those that the steps of the network may have."""
        stored = (*MATRIX_STEPS, *get_args(VectorStep))
        roles = [f"router_{at}" for at, step in enumerate(self.network) if step in stored]
        return [*roles, *(f"{role}_bias" for role in roles)]

    @property
    def roles_by_expert(self) -> list[str]:
        """Those of the network from its last matrix on, which have a row or a value for each logit."""
        roles = [f"router_{at}" for at in range(len(self.network))]
        roles = roles[roles.index(self.matrix_roles[-1]) :] if roles else []
        return [*roles, *(f"{role}_bias" for role in roles)]

    @property
    def _choice_text(self) -> str:
        if self.hashed:
            return f"{self.top_k or '?'} by token id"
        if not self.is_variable:
            return f"top {self.top_k or '?'}"
        limits = {
            f"top-p {self.top_p or 0:g}": self.top_p is not None,
            f"scores above {self.threshold or 0:g}": self.threshold is not None,
            "at least 1": self.keeps_best,
            f"at most {self.top_k}": self.top_k is not None,
        }
        return ", ".join(limit for limit, applies in limits.items() if applies)

    @property
    def text(self) -> str:
        """`sigmoid, top 8 with selection bias, renormalised, × 2.5`"""
        choice = self._choice_text
        if self.score is None:
            return f"{choice}, rule unknown"
        if self.groups > 1:
            choice += f" from {self.groups_kept} of {self.groups} groups"
        if self.selection_bias:
            choice += " with selection bias on the logits" if self.biases_logits else " with selection bias"
        if self.weighs_bias:
            choice += " that also weighs"
        shared = counted(self.scored_shared, "shared expert")
        network = " → ".join(_STEP_TITLES.get(step, step) for step in self.network)
        fixed = f"among them always the last {counted(self.fixed_experts, 'expert')}, scored apart"
        steps = {
            "a router and experts each for text and images": self.by_modality,
            f"logits by an MLP ({network})": len(self.matrix_roles) > 1,
            f"logits by {network}": bool(self.network) and len(self.matrix_roles) == 1,
            f"logits × {self.logit_scale:g}": self.logit_scale != 1,
            f"logits capped at {self.logit_cap:g}": self.logit_cap > 0,
            _SCORE_TITLES.get(self.score, self.score): True,
            choice: True,
            f"among them {counted(self.zero_experts, 'zero expert')} returning the input": self.zero_experts > 0,
            f"among them {counted(self.skips, 'skip')} returning nothing": self.skips > 0,
            fixed: self.fixed_experts > 0,
            _WEIGHTING_TITLES.get(self.weighting, ""): self.weighting != "score",
            "renormalised": self.renormalize and not self.scored_shared,
            f"renormalised with the scores of {shared}": self.renormalize and self.scored_shared > 0,
            f"with {self.guard:g} added to the divisor": self.guard > 0,
            f"× {self.scale:g}": self.scale != 1,
            "weighing the input": self.weighs_input,
            f"dropping an expert's tokens past {self.capacity} in a sequence": self.capacity is not None,
        }
        return ", ".join(step for step, applies in steps.items() if applies)

    def simplified(self) -> "Routing":
        """Without the settings that have no effect, so that equal rules compare equal."""
        if self.score is None:
            return Routing(top_k=self.top_k, hashed=self.hashed)
        rule = replace(self, selection_bias=False, groups=1) if self.hashed else self
        if rule.groups_kept >= rule.groups:
            rule = replace(rule, groups=1, groups_kept=1, group_score="max", zeroes_dropped=False)
        if rule.selection_bias:
            return rule
        return replace(rule, biases_logits=False, weighs_bias=False, zeroes_dropped=False)


class Wiring(Struct, frozen=True):
    """What a model's own code shows of a router's tensors, besides its one matrix. See `Mixture` for the fields."""

    roles: dict[str, str] = {}  # by their names within the mixture's module
    bias: str | None = None  # the name of that one matrix's, if the code adds it to the logits
    turned: tuple[str, ...] = ()
    bounds: dict[str, tuple[float | None, float | None]] = {}
    norm_eps: float | None = None
    unused: tuple[str, ...] = ()  # the names of those that play no part in the output
    clamps_logits: bool = False


class WiredRule(Decision[Routing], frozen=True):
    wiring: Wiring = Wiring()


class Mixture(Struct, frozen=True, kw_only=True):
    """One MoE layer. Its experts are the routed and shared blocks of the same stack and layer.

    | Role in `weights` | What it does |
    |---|---|
    | `router`, `router_bias` | make the logits |
    | `router_0`, `router_0_bias`, … | take their place in a `network`: the weights of each step, by its position |
    | `training_noise` | scales the noise on the logits in training, and plays no part in inference |
    | `unused.NAME` | is built by the model's own code, which computes the output without it |
    | `image_router` | takes the router's place for image tokens |
    | `router_scale` | multiplies the router's input, after an RMS norm and a division by √hidden |
    | `selection_bias`, `hash_table` | choose experts |
    | `expert_scale` | multiplies each expert's weight |
    | `weight_scale` | multiplies all weights |
    | `latent_input_norm` | an RMS norm times (1 + weight), between `latent_down` and the experts |
    | `latent_down`, `latent_norm`, `latent_up` | come before the routed experts; after their sum; after that |
    | `shared_gate` | its sigmoid multiplies the shared experts' output |
    | `output_bias`, `output_norm` | come after the sum of routed and shared |
    """

    stack: str
    layer: int
    path: str  # of the module that holds router and experts, such as `model.layers.3.mlp`
    routing: Routing
    basis: Basis
    evidence: tuple[Evidence, ...] = ()
    doubts: tuple[str, ...] = ()  # why the basis is not `catalog`
    weights: dict[str, Weight] = {}
    strays: tuple[Weight, ...] = ()  # the module's other weights that belong to no expert: they are unexplained
    output_scale: float = 1.0  # on the sum of routed and shared
    norm_eps: float = 1e-6  # of the norms among `weights`, and of those in the router's network
    turned: tuple[str, ...] = ()  # the roles of the network's matrices that are stored [inputs, outputs]
    bounds: dict[str, tuple[float | None, float | None]] = {}  # by role, to which a weight is clamped before its use
    obstacle: str | None = None  # why the whole layer cannot be recomputed from these values, if it cannot
    lacks_only_top_k: bool = False  # there would be no obstacle if that were known
    has_unread_steps: bool = False  # in the model's own code, and any key of the config may bear on them
    clamps_logits: bool = False  # the model's own code does, and `routing` does not
    needs_router: bool = True  # false if the model's own code shows no one matrix that chooses among its experts
    router_rows: int | None = None  # as the model's own code builds its router
    experts: int = 0  # the stored ones that its router chooses among
    modality: Modality | None = None  # of the tokens that it takes, if the layer has a mixture for each
    first_expert: int = 0  # the stored number of the router's expert 0

    @property
    def name(self) -> str:
        """Tells apart the two mixtures that can lie at one path."""
        return f"{self.path}.{ERNIE_MODULES['image']}" if self.first_expert else self.path

    @property
    def is_router_turned(self) -> bool:
        """Whether it is stored as `[hidden, experts]`. The shape tells, unless it is square."""
        router = self.weights.get("router")
        if router is None or len(router.shape) != 2:
            return False
        rows, columns = router.shape
        if rows != columns:
            return columns == self.experts + self.routing.spare_logits
        has_both_routers = self.routing.by_modality and "image_router" in self.weights
        return has_both_routers or router.name.endswith(TURNED_ROUTER_ENDING)

    @property
    def all_weights(self) -> tuple[Weight, ...]:
        return *self.weights.values(), *self.strays
