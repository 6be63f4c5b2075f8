"""FFNs as diagrams, and stacks as maps of their layers."""

from collections.abc import Iterator, Sequence

from ffn_inspect.detect.inspection import Ffn, Inspection, Stack
from ffn_inspect.groups import by_key
from ffn_inspect.views.document import Diagram, LayerMap
from ffn_inspect.views.facts import experts_text, layer_kinds, layer_names, layers_text, role_word

_MOST_DIAGRAMS, _LONGEST_MAP = 4, 512


def diagrams(ffns: Sequence[Ffn]) -> Iterator[Diagram]:
    """One for each tower and role. Where sizes vary by layer, it is that of the most layers, and says which."""
    known = [ffn for ffn in ffns if ffn.form.gated is not None]
    groups = list(by_key(known, lambda ffn: (ffn.tower, ffn.role)).values())
    for alike in groups[:_MOST_DIAGRAMS]:
        ffn = max(alike, key=lambda ffn: len(ffn.layers))
        title = f"{role_word(ffn)}, {experts_text([ffn])} experts" if ffn.experts else role_word(ffn)
        caption = f"{layer_names(ffn.layers)} of {ffn.stack}" if ffn.layers else ffn.stack
        yield Diagram(title, caption, ffn, factors=ffn.form.factors, clamp=ffn.form.clamped_gate)


def layer_map(inspection: Inspection, stack: Stack) -> LayerMap:
    kinds = layer_kinds(inspection, stack)
    return LayerMap(stack.name, layers_text(kinds), kinds if len(kinds) <= _LONGEST_MAP else {})
