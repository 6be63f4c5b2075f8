"""Apply a PEFT adapter to the weights of its base. What cannot be applied to an FFN is unexplained there."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint, Tensor
from ffn_inspect.checkpoint.adapter import Adapter
from ffn_inspect.detect.adapter.placing import MisfitError, Placement, own_name
from ffn_inspect.detect.adapter.settings import Settings, unexplained_keys
from ffn_inspect.detect.adapter.targets import Targets
from ffn_inspect.detect.config import model_type_of
from ffn_inspect.detect.layer_ffn import LayerFfn, Unexplained
from ffn_inspect.detect.names import is_numbered, sounds_like_norm
from ffn_inspect.errors import InspectError
from ffn_inspect.wording import counted, printable

_MOST_NAMED = 4  # of one FFN
_ATTENTION = re.compile(r"(attn|attention)\.", re.IGNORECASE)


def with_adapter_applied(
    checkpoint: Checkpoint, adapter: Adapter, ffns: list[LayerFfn]
) -> tuple[Checkpoint, list[LayerFfn]]:
    """`ffns` are those of the base."""
    obstacles = dict(unexplained_keys(adapter.config))
    if not adapter.store.stored:
        obstacles = {"tensors": "the adapter's tensors could not be read"}
    elif not checkpoint.weights:
        obstacles = {"base": f"the adapter cannot be applied, as there are no weights in {adapter.base}"}
    if obstacles:
        return _unapplied(checkpoint, adapter, ffns, obstacles)
    settings = Settings(adapter.config)
    targets = Targets(checkpoint, ffns)
    try:
        placement = Placement(list(adapter.tensors()), settings, targets, model_type_of(checkpoint.config))
    except MisfitError as error:
        message = f"{checkpoint.name} does not fit {adapter.base}: {error.message}"
        raise InspectError(message, "give the model that it was trained on with --base") from error
    if patterns := settings.unmatchable:
        obstacles = {entry: f"the adapter's pattern {entry:.60} is invalid or too slow to match" for entry in patterns}
        return _unapplied(checkpoint, adapter, ffns, obstacles)
    left_out = {
        own_name(tensor): f"the adapter's {own_name(tensor)} {why}" for tensor, why in placement.left_out.items()
    }
    terms = {name: tuple(own) for name, own in placement.terms.items()}
    doubts = _by_ffn(placement, ffns)
    ffns = [ffn.with_unexplained(_items({name: left_out[name] for name in doubts[at]})) for at, ffn in enumerate(ffns)]
    adapter = replace(adapter, terms=terms, left_out=left_out)
    ffns = [ffn.with_unexplained(_items(_unmergeable(checkpoint, adapter, ffn))) for ffn in ffns]
    return replace(checkpoint, adapter=adapter), ffns


def _unmergeable(checkpoint: Checkpoint, adapter: Adapter, ffn: LayerFfn) -> dict[str, str]:
    """PEFT adds its product beside a projection's module, and so without the norm or the rounding within that."""
    roles = {role for extra in ffn.extras for role in extra.projections}
    sentences = {}
    for role, projection in ffn.projections.items():
        if role not in roles:
            continue
        name, experts = projection.weight.name, projection.expert_numbers(checkpoint) if ffn.experts else []
        if any(adapter.terms_of(name, expert) for expert in (None, *experts)):
            sentences[name] = f"the adapter cannot be merged into {name}, whose module norms or rounds"
    return sentences


def _unapplied(
    checkpoint: Checkpoint, adapter: Adapter, ffns: list[LayerFfn], obstacles: dict[str, str]
) -> tuple[Checkpoint, list[LayerFfn]]:
    checkpoint = replace(checkpoint, adapter=replace(adapter, left_out=obstacles))
    return checkpoint, [ffn.with_unexplained(_items(obstacles)) for ffn in ffns]


def _items(sentences: dict[str, str]) -> list[Unexplained]:
    items = [Unexplained("adapter", printable(name), printable(text)) for name, text in sentences.items()]
    if len(items) > _MOST_NAMED:
        text = f"{counted(len(items) - _MOST_NAMED, 'more part')} of the adapter cannot be applied"
        items[_MOST_NAMED:] = [replace(items[_MOST_NAMED], text=text)]
    return items


def _by_ffn(placement: Placement, ffns: Sequence[LayerFfn]) -> dict[int, list[str]]:
    """By the index of each FFN, the tensors that were left out and may be meant for it."""
    owners = {weight.name: at for at, ffn in enumerate(ffns) for weight in (*ffn.inner_weights, *ffn.input_norm)}
    of_layers = defaultdict(list)
    for at, ffn in enumerate(ffns):
        of_layers[str(ffn.layer)].append(at)

    def suspects(tensor: Tensor) -> Iterable[int]:
        name = own_name(tensor)
        if home := placement.homes.get(tensor):
            return [owners[home]] if home in owners else []
        # Not every FFN is named like one, so all of a layer is suspect but what is attention's.
        if not is_numbered(name) or (_ATTENTION.search(name) and not sounds_like_norm(name)):
            return []
        return next((of_layers[part] for part in name.split(".") if part in of_layers), range(len(ffns)))

    found = defaultdict(list)
    for tensor in placement.left_out:
        for at in suspects(tensor):
            found[at].append(own_name(tensor))
    return found
