"""Find a model's FFNs, and what they compute, by running them. No name and no config key is consulted.

An FFN is one or two matrices that widen a token's vector, a function of their outputs channel by channel, and a matrix
that narrows it again.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from ffn_inspect.compute.model_code.isolate import Reached, run_isolated
from ffn_inspect.compute.model_code.products import Product, Products
from ffn_inspect.compute.probing.identify import identify
from ffn_inspect.forms import Form
from ffn_inspect.forms.formulas import hidden, split_fused
from fixtures.tiny import build

TOKENS = 36
TOLERANCE = 5e-7  # float32 rounding is 5e-8 by the measure in `_distance`; a clamp at 10 misplaced is 3e-6
SCALES = (0.1, 1.0, 3.0, 10.0, 40.0)
_LEARNED = {"PReLU": "prelu", "XIELUActivation": "xielu"}
_NEVER_AN_FFN = re.compile("(?<!Residual)Attention$|Mixer$|Mamba\\w*$|DeltaNet$")


@dataclass(frozen=True)
class Chain:
    """Matrices that could be an FFN, and how to run them."""

    owner: str  # the module to call
    keep: tuple[str, ...]  # its parts that must really run
    widening: tuple[str, ...]  # one or two parameters
    narrowing: str
    hidden_size: int


@dataclass(frozen=True)
class Observed:
    chain: Chain
    form: Form | None  # None if no form fits
    gate: Tensor | None  # views of the parameters, [outputs, inputs]
    up: Tensor
    down: Tensor
    norm: nn.Module | None  # applied to h
    between: tuple[str, ...]  # other matrices that it uses: convolutions and adapters


def build_to_observe(config: dict[str, Any]) -> nn.Module:
    model = build(config)
    model.set_experts_implementation("eager")  # the others hide their products in one kernel
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # some are added after the product, where they would shift the probes
                parameter.zero_()
    return model


def observe(model: nn.Module, chains: Iterable[Chain], hints: Iterable[Form] = ()) -> list[Observed]:
    return [seen for chain in chains if (seen := _probe(model, chain, list(hints)))]


def find_chains(model: nn.Module) -> list[Chain]:
    """Innermost modules first, so that each FFN is run with as little around it as can be."""
    chains: list[Chain] = []
    free = {name: p for name, p in model.named_parameters() if p.ndim > 1 and re.search(r"\.\d+\.", name)}
    for owner, module in reversed(list(model.named_modules())):
        if isinstance(module, nn.ModuleList | nn.ModuleDict) or not re.search(r"\.\d+(\.|$)", owner):
            continue
        inside = {name: p for name, p in free.items() if name.startswith(f"{owner}.")}
        if _NEVER_AN_FFN.search(type(module).__name__):
            free = {name: p for name, p in free.items() if name not in inside}
            continue
        near = {name: p for name, p in inside.items() if name.count(".") - owner.count(".") <= 4}
        for hidden_size, names in _fitting(near).items():
            for chain in _traced(model, owner, [name for name in names if name in free], hidden_size):
                chains.append(chain)
                for name in (*chain.widening, chain.narrowing):
                    free.pop(name, None)
    return chains[::-1]


def _fitting(matrices: dict[str, nn.Parameter]) -> dict[int, list[str]]:
    """By hidden size, the matrices whose shapes could pair up. Experts may be stacked along either side."""
    found: dict[int, dict[str, None]] = {}
    for (first, a), (second, b) in combinations(matrices.items(), 2):
        (narrow, wide), (other_narrow, other_wide) = _sides(a), _sides(b)
        if narrow == other_narrow < min(wide, other_wide) and wide / other_wide in (0.5, 1, 2):
            found.setdefault(narrow, {}).update({first: None, second: None})
    return {size: list(names) for size, names in found.items()}


def _sides(matrix: Tensor) -> list[int]:
    is_kernel = matrix.ndim > 3 or (matrix.ndim == 3 and matrix.shape[2] < 12)
    return sorted(matrix.shape[:2] if is_kernel else matrix.shape[-2:])


def _traced(model: nn.Module, owner: str, names: list[str], hidden_size: int) -> list[Chain]:
    """The chains among these matrices in the order of a real run: first with the whole module, then with them alone."""
    holders = tuple(dict.fromkeys(name.rpartition(".")[0] for name in names))
    module = model.get_submodule(owner)
    for keep in (tuple(f"{owner}.{name}" for name, _ in module.named_children()), holders) if names else ():
        products: list[Product] = []
        chains: dict[str, Chain] = {}

        def attempt(
            call: Callable[[], object], keep: Any = keep, products: Any = products, chains: Any = chains
        ) -> None:
            products.clear()
            try:
                with Products(model, products.append):
                    call()
            finally:  # what follows the FFN may well fail
                for widening, narrowing in _sequences([p for p in products if p.parameter in names], hidden_size):
                    chains.setdefault(narrowing, Chain(owner, keep, widening, narrowing, hidden_size))
                if chains:
                    raise Reached

        _run(model, owner, keep, hidden_size, attempt)
        if chains:
            return list(chains.values())
    return []


def _sequences(products: list[Product], hidden_size: int) -> Iterator[tuple[tuple[str, ...], str]]:
    widening: list[Product] = []
    for product in products:
        outputs, inputs = product.matrix.shape
        if inputs == hidden_size < outputs:
            widening.append(product)
        elif outputs == hidden_size < inputs and len(product.inputs):
            fitting = [p for p in widening if len(p.matrix) in (inputs, 2 * inputs)][-2:]
            if fitting and not torch.equal(fitting[0].inputs, fitting[-1].inputs):  # two FFNs, run in step
                fitting = fitting[:1] if fitting[0].parameter != fitting[1].parameter else fitting[1:]
            if fitting:
                yield tuple(dict.fromkeys(p.parameter for p in fitting)), product.parameter
                widening = [p for p in widening if p.parameter not in {used.parameter for used in fitting}]


def _run(model: nn.Module, owner: str, keep: Iterable[str], hidden_size: int, attempt: Any) -> None:
    states = torch.randn(TOKENS, hidden_size, generator=torch.Generator().manual_seed(0))
    layer = next(int(word) for word in owner.split(".") if word.isdecimal())
    run_isolated(model.get_submodule(owner), {model.get_submodule(name) for name in keep}, states, attempt, layer)


def _probe(model: nn.Module, chain: Chain, hints: list[Form]) -> Observed | None:
    """Put values of every scale in place of the widening products, and see what the narrowing one receives."""
    fed: dict[str, tuple[Tensor, Tensor]] = {}
    between: list[str] = []
    inner: list[nn.Module] = []
    last: list[Product] = []
    generator = torch.Generator().manual_seed(1)

    def is_wide(values: Tensor) -> bool:
        return any(len(matrix) // parts in values.shape for matrix, _ in fed.values() for parts in (1, 2))

    def watch(product: Product) -> Tensor | None:
        if product.parameter in chain.widening:
            if product.parameter in fed or not len(product.inputs):  # one expert is enough
                return None
            scales = torch.tensor(SCALES)[torch.randint(len(SCALES), product.outputs.shape, generator=generator)]
            fed[product.parameter] = product.matrix, torch.randn(scales.shape, generator=generator) * scales
            return fed[product.parameter][1].clone()
        if product.parameter == chain.narrowing and len(product.inputs):
            last.append(product)
            raise Reached
        if product.parameter == chain.narrowing or not is_wide(product.outputs):
            return None
        between.append(product.parameter)
        is_depthwise = product.matrix.shape[1] == 1 and product.inputs.shape == product.outputs.shape
        return product.inputs if is_depthwise else torch.zeros_like(product.outputs)

    def bypass_norm(module: nn.Module, args: tuple[Tensor, ...], _: Tensor) -> Tensor | None:
        if not args or not isinstance(args[0], Tensor) or not is_wide(args[0]):
            return None
        inner.append(module)
        return args[0] if _is_norm(module) else None

    def attempt(call: Callable[[], object]) -> None:
        fed.clear(), between.clear(), inner.clear()
        with Products(model, watch), _hooked(model.get_submodule(chain.owner), bypass_norm):
            call()

    _run(model, chain.owner, chain.keep, chain.hidden_size, attempt)
    if not last or len(fed) < len(chain.widening):
        return None
    h, down = last[0].inputs, last[0].matrix
    norm = next(filter(_is_norm, inner), None)
    learned = next((_LEARNED[name] for module in inner if (name := type(module).__name__) in _LEARNED), None)
    readings = list(_readings(list(fed.values()), h.shape[1]))
    for (gate, g), (up, u) in readings:
        if learned:
            return Observed(chain, Form(gate is not None, learned), gate, up, down, norm, tuple(between))
        if u.shape == h.shape and _depends_as_a_gate_would(g, u, h):
            fit = identify(_distance(g, u, h), gated=gate is not None, tolerance=TOLERANCE, hints=hints)
            if fit:
                return Observed(chain, fit.form, gate, up, down, norm, tuple(between))
    if between:  # a convolution block, such as a conformer's or a MobileNet's
        return None
    (gate, _), (up, _) = readings[0]
    return Observed(chain, None, gate, up, down, norm, tuple(between))


def _is_norm(module: nn.Module) -> bool:
    return re.search("Norm|GRN", type(module).__name__) is not None and next(module.children(), None) is None


@contextmanager
def _hooked(module: nn.Module, hook: Any) -> Iterator[None]:
    with ExitStack() as hooks:
        for part in module.modules():
            hooks.enter_context(part.register_forward_hook(hook))
        yield


def _readings(fed: list[tuple[Tensor, Tensor]], width: int) -> Iterator[tuple[Any, Any]]:
    """Each way to take the widening products as (matrix, values) of a gate and of an up projection."""
    if len(fed) == 2:
        yield fed[0], fed[1]
        yield fed[1], fed[0]
    elif len(fed[0][0]) == width:
        yield (None, None), fed[0]
    else:
        for order in ("gate_first", "up_first", "interleaved"):
            yield tuple(zip(split_fused(fed[0][0], order, 0), split_fused(fed[0][1], order), strict=True))


def _depends_as_a_gate_would(g: Tensor | None, u: Tensor, h: Tensor) -> bool:
    """Spares the search for constants where gate and up are misread: every form is monotonic in `u`."""
    if g is None:
        return True
    open_gate = (g > 2) & (u.abs() > 2)
    return bool((h[open_gate].sign() == u[open_gate].sign()).all())


def _distance(g: Tensor | None, u: Tensor, h: Tensor) -> Callable[[Form], float]:
    # Errors are weighed by the size of their operands, or the largest scale would drown the others.
    size = (1 + u.abs()) * (1 if g is None else 1 + g.abs()) + h.abs()

    def distance(form: Form) -> float:
        error = float(((hidden(form, g, u) - h) / size).square().mean().sqrt())
        return error if math.isfinite(error) else math.inf

    return distance
