"""Which stored weights count as parameters: not buffers, second copies of tied weights, or what is never loaded."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from ffn_inspect.checkpoint import is_bookkeeping
from ffn_inspect.detect.catalog.parameters import Buffers, Fact, Parameters, Tied, Unstored, Unused, facts_for
from ffn_inspect.detect.config import (
    Config,
    Scope,
    dotted,
    has_own_code,
    lookup,
    model_type_of,
    part_of,
    scopes,
    size_of,
)
from ffn_inspect.detect.copies import repeated_ffns
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.library_model import library_model
from ffn_inspect.detect.names import tower_named
from ffn_inspect.params.parts import Placed

ParameterKind = Literal["parameter", "mtp", "tied", "buffer", "bookkeeping", "unused"]

TIE_KEY = "tie_word_embeddings"
# Most of these are no longer saved, but published files still hold them.
_BUFFERS = (
    *(".inv_freq", ".rope.freqs", ".cos_cached", ".sin_cached", ".masked_bias", ".causal_mask", "._float_tensor"),
    *(".running_mean", ".running_var", ".num_batches_tracked", ".position_ids", ".encoder.version", ".decoder.version"),
    *(".rope_freqs.weight", ".rope_factors_long.weight", ".rope_factors_short.weight", ".exp_probs_b.bias"),  # GGUF's
    ".layer_output_scale.weight",  # GGUF's, for Gemma 4
)
_INDEX_DTYPES = ("I64", "U64", "I32", "BOOL")
_HEADS = ("lm_head.weight", "embed_out.weight")
_TOKEN_TABLES = ("embed_tokens.weight", "embed_in.weight", "wte.weight", "word_embeddings.weight", "shared.weight")


def is_buffer_by_rules(pattern: str, shape: tuple[int, ...], dtype: str) -> bool:
    is_causal_mask = pattern.endswith(".bias") and len(shape) == 4 and shape[:2] == (1, 1) and shape[2] == shape[3] > 1
    return is_causal_mask or dtype in _INDEX_DTYPES or f".{pattern}".endswith(_BUFFERS)


def parameter_kinds(weights: Sequence[Placed], config: Config, zero_biases: set[str]) -> list[ParameterKind]:
    facts = list(_facts(config))
    buffers = _endings([name for _, fact in facts if isinstance(fact, Buffers) for name in fact.names])
    parameters = _endings([name for _, fact in facts if isinstance(fact, Parameters) for name in fact.names])
    unused = [
        re.compile(expression)
        for scope, fact in facts
        if isinstance(fact, Unused) and not scope and config.get("architectures") == [fact.architecture]
        for expression in fact.expressions
    ]
    copies = set(_tied_copies([placed for placed in weights if placed.layer is None and not placed.mtp], facts, config))

    def kind_of(placed: Placed) -> ParameterKind:
        weight, dotted = placed.weight, f".{placed.pattern}"
        if not weight.layout and not dotted.endswith(parameters):
            if is_bookkeeping(weight.name):
                return "bookkeeping"
            if is_buffer_by_rules(placed.pattern, weight.shape, weight.values.dtype):
                return "buffer"
        if placed.mtp:
            return "mtp"
        if dotted.endswith(buffers):
            return "buffer"
        if weight.name in copies:
            return "tied"
        return "unused" if any(expression.search(weight.name) for expression in unused) else "parameter"

    known: dict[tuple[str, bool, str], ParameterKind] = {}
    found = []
    for placed in weights:
        key = placed.pattern, placed.mtp, placed.weight.values.dtype
        if key not in known:
            known[key] = kind_of(placed)
        found.append("bookkeeping" if placed.weight.name in zero_biases else known[key])
    return found


def with_aliases_tied(
    weights: Sequence[Placed], kinds: list[ParameterKind], inspection: Inspection
) -> list[ParameterKind]:
    """A tensor that a file stores under several names is one parameter, unless the config keeps the names apart."""
    aliases, config = inspection.checkpoint.aliases, inspection.checkpoint.config
    if not aliases:
        return kinds
    repeated_layers = {(ffn.stack, ffn.layer) for ffn in repeated_ffns(inspection)}
    counted = {
        placed.weight.values.name
        for placed, kind in zip(weights, kinds, strict=True)
        if kind == "parameter" and (placed.stack, placed.layer) not in repeated_layers
    }
    if config.get(TIE_KEY) is False:
        counted = {name for name in counted if not name.endswith(_HEADS)}
    copies: set[str] = set()
    for names in aliases:
        copies.update([name for name in names if name in counted][1:])
    return ["tied" if p.weight.values.name in copies else kind for p, kind in zip(weights, kinds, strict=True)]


def unstored(weights: Sequence[Placed], config: Config) -> Iterator[tuple[str, int]]:
    """The name and size of each parameter that transformers computes and the files lack."""
    for scope, fact in _facts(config):
        if isinstance(fact, Unstored):
            module = f".{fact.name.partition('.')[0]}."
            beside = {f".{placed.pattern}" for placed in weights if module in f".{placed.pattern}"}
            size = math.prod(size_of(part_of(config, scope), [key]) or 0 for key in fact.shape)
            if size and beside and not any(name.endswith(f".{fact.name}") for name in beside):
                yield fact.name, size


def _endings(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names)


def _facts(config: Config) -> Iterator[tuple[Scope, Fact]]:
    """Those of the model and of its towers, which may be of any type.

    A tower with code of its own is built by that code, whatever its type is called.
    """
    if library := library_model(config):
        yield (), Buffers(library.buffers)
    if isinstance(architecture := config.get("general.architecture"), str):  # of a GGUF file
        from ffn_inspect.detect.catalog.llama_cpp import graph_for

        graph = graph_for(architecture)
        if graph and graph.learns_selection_bias:
            yield (), Parameters(("exp_probs_b.bias",))
    for scope in scopes(config):
        part = part_of(config, scope)
        if not (scope and has_own_code(part)):
            yield from ((scope, fact) for fact in facts_for(model_type_of(part)))


def _tied_copies(weights: list[Placed], facts: list[tuple[Scope, Fact]], config: Config) -> Iterator[str]:
    ties = [(scope, fact) for scope, fact in facts if isinstance(fact, Tied)]
    if all(scope for scope, _ in ties):
        ties.append(((), _usual_tie(config)))
    for scope, tie in ties:
        names = _endings(_tied_names(tie, config, scope))
        yield from _copies([[p for p in weights if f".{p.pattern}".endswith(name)] for name in names])


def _usual_tie(config: Config) -> Tied:
    """The head is the token table if the config, or else its text part, says so."""
    keys = (dotted(scope, TIE_KEY) for scope in scopes(config) if not scope or tower_named(".".join(scope)) == "text")
    present = tuple(key for key in keys if isinstance(lookup(config, key), bool))
    return Tied(_TOKEN_TABLES + _HEADS, present[:1], default=False)


def _tied_names(tie: Tied, config: Config, scope: Scope) -> tuple[str, ...]:
    part = part_of(config, scope)
    # T5's code always ties, and then keeps a stored head apart if it differs. These keys say that it does.
    if tie.default and not tie.keys:
        has_own_head = any(part.get(key) is False for key in (TIE_KEY, "scale_decoder_outputs"))
        return tuple(name for name in tie.names if not (has_own_head and name in _HEADS))
    if scope and config.get(TIE_KEY) is False:
        return ()
    said = [lookup(part, key) for key in tie.keys if isinstance(lookup(part, key), bool)]
    is_tied = any(said) if said else tie.default
    return tie.names if is_tied else ()


def _copies(candidates: list[list[Placed]]) -> Iterator[str]:
    """Each name but the first stands for one copy. If it fits several weights, the outermost is meant."""
    present = [group for group in candidates if group]
    kept = {placed.weight.name: placed.weight.shape for group in present[:1] for placed in group}
    seen = set(kept)
    for group in present[1:]:
        alike = [p.weight.name for p in group if p.weight.shape in kept.values() and p.weight.name not in seen]
        if alike:
            name = min(alike, key=len)
            seen.add(name)
            yield name
