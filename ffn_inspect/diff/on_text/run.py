"""Run the text through A's model, and compare each block with B's as the model passes it.

No activations outlive their layer, and B is never held whole: it is read again for each batch of windows.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor, nn

from ffn_inspect.activations.loading import download
from ffn_inspect.activations.run import SELF_PADDING, refuse_foreign_tokens, text_entry
from ffn_inspect.activations.session import Session
from ffn_inspect.activations.watch import Follower, Passage, counterpart, ffns_in_memory
from ffn_inspect.compute.device import device_title, true_float32
from ffn_inspect.compute.model_code.classes import sealed
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.diff.on_text import TextRequest
from ffn_inspect.diff.on_text.block import require_computable
from ffn_inspect.diff.on_text.comparison import Comparison, block_place
from ffn_inspect.diff.on_text.inputs import NormCall, norms_of
from ffn_inspect.diff.on_text.results import TextError, TextErrors
from ffn_inspect.diff.on_text.stream import stream_rotations
from ffn_inspect.diff.pairing import Counterparts, Pairing, place_of
from ffn_inspect.diff.results import Gap
from ffn_inspect.errors import InspectError
from ffn_inspect.groups import by_key
from ffn_inspect.progress import Progress

_WINDOWS_AT_ONCE = 8  # so that reading B costs little beside the products

Site = tuple[LayerFfn, Comparison]  # with the block as it is in memory


def compare_on_text(
    session: Session, request: TextRequest, a: Inspection, b: Inspection, pairing: Pairing, progress: Progress
) -> TextErrors:
    download(b.checkpoint, progress)
    model, trust_remote_code = session.model, request.settings.trust_remote_code
    failure = f"{a.checkpoint.name} does not run on text alone"
    notes = [note for note in session.stored.notes if note not in a.notes]
    sites: list[Site] = []
    with sealed(failure, trust_remote_code=trust_remote_code), true_float32(session.device):
        try:
            rotations = stream_rotations(a.checkpoint, b.checkpoint, pairing.pairs, session.device)
        except InspectError as error:
            gaps = [Gap(error.message)]
        else:
            sites, gaps = _plan(model, session.stored, a, b, pairing, rotations)
            if rotations:
                notes.append("B's residual stream is rotated; the rotation was fitted, and its own error is included")
        tokens = _run(model, sites, session, progress) if sites else 0
    results = [comparison.result() for _, comparison in sites]
    errors = [result for result in results if isinstance(result, TextError)]
    return TextErrors(
        file=str(request.text.file),
        tokens=tokens,
        context=session.context,
        device=device_title(session.device),
        dtype=session.dtype,
        errors=tuple(sorted(errors, key=lambda found: -found.error)),
        not_measured=(*gaps, *(result for result in results if isinstance(result, Gap))),
        notes=tuple(notes),
    )


def _plan(
    model: nn.Module, loaded: Inspection, a: Inspection, b: Inspection, pairing: Pairing, rotations: dict[str, Tensor]
) -> tuple[list[Site], list[Gap]]:
    in_memory = ffns_in_memory(model, loaded.checkpoint)
    shared = {(each.path, each.role) for ffn in a.layer_ffns for each in ffn.shared}
    lone = [ffn for ffn in pairing.only_a if (ffn.path, ffn.role) not in shared]
    sites, gaps = [], [Gap("B has no counterpart", block_place(place_of(ffn))) for ffn in lone]
    for pair in pairing.pairs:
        if (pair.a.path, pair.a.role) in shared:
            continue
        try:
            sites.append(_site(model, in_memory, pair, a, b, rotations.get(pair.a.stack)))
        except InspectError as error:
            gaps.append(Gap(error.message, block_place(pair.place)))
    return sites, gaps


def _site(
    model: nn.Module,
    in_memory: Iterable[LayerFfn],
    pair: Counterparts,
    a: Inspection,
    b: Inspection,
    rotation: Tensor | None,
) -> Site:
    for side, ffn in (("A", pair.a), ("B", pair.b)):
        try:
            require_computable(ffn)
        except InspectError as error:
            raise InspectError(f"in {side}, {error.message}") from error
    loaded = counterpart(pair.a, in_memory)
    if loaded is None or bool(loaded.mixture) != bool(pair.a.mixture):
        raise InspectError("the model's code does not load it as an FFN of its own")
    if not loaded.mixture and (unusual := loaded.extra("factors") or loaded.extra("rounding")):
        raise InspectError(f"the products of A cannot be watched ({unusual.text})")
    norms = norms_of(model, loaded, pair, a.checkpoint, b.checkpoint, is_rotated=rotation is not None)
    return loaded, Comparison(pair, a.checkpoint, b.checkpoint, norms, rotation)


def _run(model: Any, sites: list[Site], session: Session, progress: Progress) -> int:
    pads_itself = session.stored.model_type in SELF_PADDING
    tap, forward, tokens = _Tap(model, sites), text_entry(model), 0
    for batch in _batches(session.with_progress(session.windows, progress), 1 if pads_itself else _WINDOWS_AT_ONCE):
        for window in batch:
            refuse_foreign_tokens(model, window)
        ids = torch.tensor(batch, device=session.device)
        tap.token_ids = ids.flatten()
        tap.real_rows = ids.numel() if pads_itself else None
        with tap.products:
            forward(ids, ids)
        tokens += ids.numel()
    if not tokens:
        raise InspectError("the text has no tokens")
    return tokens


def _batches(windows: Iterable[list[int]], size: int) -> Iterator[list[list[int]]]:
    """Of windows that are equally long, so that none is padded."""
    for _, alike in groupby(windows, len):
        while batch := list(islice(alike, size)):
            yield batch


class _Tap(Follower):
    """Hands what each block took and gave to its comparisons: a dense FFN by its products, a mixture by its module."""

    def __init__(self, model: nn.Module, sites: list[Site]) -> None:
        by_block = by_key(sites, lambda site: site[0].down.weight.name).values()
        blocks = [(alike[0][0], [comparison for _, comparison in alike]) for alike in by_block]
        super().__init__(model, [ffn for ffn, _ in blocks if not ffn.mixture])
        self._dense = [comparisons for ffn, comparisons in blocks if not ffn.mixture]
        self._norm_call: NormCall | None = None  # only the latest, so that no layer's inputs are kept
        self.token_ids = torch.empty(0)
        self.real_rows: int | None = None
        for ffn, comparisons in blocks:
            if ffn.mixture:
                model.get_submodule(ffn.mixture.path).register_forward_hook(partial(self._mixed, comparisons))
        for path in {comparison.norms.path for _, comparison in sites if comparison.norms}:
            model.get_submodule(path).register_forward_pre_hook(partial(self._normed, path), with_kwargs=True)

    def passed(self, passage: Passage) -> None:
        self._compare(self._dense[passage.number], passage.values["x"], passage.values["down"])

    def _normed(self, path: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._norm_call = NormCall(path, args, kwargs) if args else None

    def _mixed(self, comparisons: list[Comparison], _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        y = output[0] if isinstance(output, tuple | list) else output
        if args and isinstance(args[0], Tensor) and isinstance(y, Tensor):
            self._compare(comparisons, args[0].flatten(0, -2).float(), y.flatten(0, -2).float())

    def _compare(self, comparisons: list[Comparison], x: Tensor, y: Tensor) -> None:
        for comparison in comparisons:
            comparison.add(x, y, self._norm_call, self.token_ids, self.real_rows)
