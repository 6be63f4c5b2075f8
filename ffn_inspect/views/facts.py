"""What the documents of several commands share: the facts of a model in words, its header and its notes."""

from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from os.path import commonprefix

from ffn_inspect.detect.inspection import Ffn, Inspection, Stack
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.groups import by_key
from ffn_inspect.params import Params
from ffn_inspect.params.parts import PARTS, Part
from ffn_inspect.views.document import Block, Breakdown, Bullets, LayerKind, Paragraph, Pictures, Section, Slice
from ffn_inspect.wording import counted, ranges, short_count

ROLE_WORDS = {"dense": "dense", "routed_experts": "routed", "shared_experts": "shared"}
PART_WORDS: dict[Part, str] = {part: part.replace("_", " ") for part in PARTS}
PART_WORDS |= {"dense": "dense FFN", "latent": "latent projections"}


def model_header(report: Params) -> Section:
    totals = totals_text(report)
    blocks: list[Block] = [Paragraph(totals, depth=0)] if totals else []
    blocks.append(Pictures(lambda: [breakdown(report)]))
    return Section(report.inspection.checkpoint.name, blocks, asides=[" · ".join(model_facts(report.inspection))])


def notes_sections(notes: Sequence[str]) -> list[Section]:
    return [Section("Notes", [Bullets(notes)])] if notes else []


def breakdown(report: Params) -> Breakdown:
    return Breakdown([Slice(PART_WORDS[part], n, colour=PARTS.index(part)) for part, n in report.parts.items() if n])


def model_facts(inspection: Inspection) -> list[str]:
    """The type, the quantization and the revision, as far as they are known."""
    checkpoint = inspection.checkpoint
    format = "GGUF" if checkpoint.format == "gguf" else None
    facts = inspection.type_title, format, quantization_text(inspection), short_revision(checkpoint.revision)
    return [fact for fact in facts if fact]


def short_revision(revision: str | None) -> str:
    return (revision or "")[:7]


def role_word(ffn: Ffn) -> str:
    return f"MTP {ROLE_WORDS[ffn.role]}" if ffn.mtp else ROLE_WORDS[ffn.role]


def layer_names(layers: Collection[int]) -> str:
    return f"{'layer' if len(layers) == 1 else 'layers'} {ranges(layers, most=2)}"


def size_range(values: Iterable[int | None]) -> str:
    """`2048`, or `1024…8192` where they differ."""
    known = sorted({value for value in values if value is not None})
    if not known:
        return "?"
    return str(known[0]) if len(known) == 1 else f"{known[0]}…{known[-1]}"


def experts_text(ffns: Sequence[Ffn]) -> str:
    """`8 of 256`."""
    if ffns[0].role == "routed_experts":
        return f"{size_range(ffn.experts_per_token for ffn in ffns)} of {size_range(ffn.experts for ffn in ffns)}"
    return size_range(ffn.experts for ffn in ffns) if ffns[0].experts else ""


def quantization_text(inspection: Inspection) -> str:
    """The layouts that the tensors have or, without any, the one that the config declares."""
    checkpoint = inspection.checkpoint
    if checkpoint.weights:
        return " + ".join(sorted({weight.packing or weight.layout for weight in checkpoint.weights if weight.layout}))
    return checkpoint.quantization.method if checkpoint.quantization else ""


def layer_kinds(inspection: Inspection, stack: Stack) -> dict[int, LayerKind]:
    kinds: dict[int, LayerKind] = dict.fromkeys(stack.layers, "without an FFN")
    ffns = [ffn for ffn in inspection.ffns if ffn.stack == stack.name]
    for ffn in sorted(ffns, key=lambda ffn: ffn.role != "dense"):  # experts outrank a dense FFN beside them
        kind: LayerKind = "dense" if ffn.role == "dense" else "MoE"
        kinds |= dict.fromkeys(ffn.layers, "MTP" if ffn.mtp else kind)
    return kinds


def layers_text(kinds: dict[int, LayerKind]) -> str:
    """`3 dense, then 75 MoE`, or just the counts where kinds keep alternating."""
    order = list(kinds.values())
    runs = [f"{len(list(run))} {kind}" for kind, run in groupby(order)]
    if len(runs) <= 3:
        return ", then ".join(runs)
    return ", ".join(f"{order.count(kind)} {kind}" for kind in dict.fromkeys(order))


def router_rules(inspection: Inspection) -> list[tuple[Mixture, list[int]]]:
    """One mixture for each distinct rule of a stack, with the layers that follow it."""
    groups = by_key(inspection.mixtures, lambda m: (m.stack, m.routing, m.basis, m.evidence, m.doubts))
    return [(members[0], sorted(mixture.layer for mixture in members)) for members in groups.values()]


def why_no_ffn(inspection: Inspection) -> list[str]:
    """Empty if there are FFNs."""
    if inspection.ffns:
        return []
    weights = inspection.checkpoint.weights
    if weights:
        tensors = counted(sum(weight.count for weight in weights), "weight")
        return [f"no FFN found: among {tensors}, no numbered layer has up and down matrices that fit together"]
    return ["no FFN found: there are no tensors to look at, and the config's keys do not describe one"]


def totals_text(report: Params) -> str:
    if report.total is None:
        return f"{short_count(report.ffn)} parameters in FFNs, from the config alone" if report.ffn else ""
    scope = " in this shard" if report.basis == "one_shard" else ""
    facts = [f"{short_count(report.total)} parameters{scope}"]
    if report.ffn and report.total:
        facts.append(f"{short_count(report.ffn)} in FFNs ({report.ffn / report.total:.0%})")
    if report.active is not None and report.active != report.total:
        facts.append(f"{short_count(report.active)} active")
    if report.mtp:
        facts.append(f"{short_count(report.mtp)} more for MTP")
    return " · ".join(facts)


def column_names(reports: Sequence[Params]) -> list[str]:
    """Without the folders that local models have in common."""
    names = [report.inspection.checkpoint.name for report in reports]
    if len(set(names)) == 1 or any(report.inspection.checkpoint.revision for report in reports):
        return names
    return _without_shared_start(names, "/")


def short_stack_names(ffns: Sequence[Ffn]) -> dict[str, str]:
    """Without the words that all stacks begin or end with: `encoder` for `model.encoder.layers`."""
    stacks = list(dict.fromkeys(ffn.stack for ffn in ffns))
    backwards = _without_shared_start([name[::-1] for name in _without_shared_start(stacks, ".")], ".")
    names = [name[::-1] for name in backwards]
    return {stack: f"stage {name}" if name.isdecimal() else name for stack, name in zip(stacks, names, strict=True)}


def _without_shared_start(names: list[str], separator: str) -> list[str]:
    paths = [name.split(separator) for name in names]
    shared = len(commonprefix([words[:-1] for words in paths]))  # noqa: RUF071 - of words, not letters
    return [separator.join(words[shared:]) for words in paths]


def named_notes(reports: Sequence[Params]) -> list[str]:
    """Each note once, after the models that it is about."""
    notes = [
        (name, note)
        for name, report in zip(column_names(reports), reports, strict=True)
        for note in (*why_no_ffn(report.inspection), *report.inspection.notes, *report.notes)
    ]
    lines = []
    for note, pairs in by_key(notes, lambda pair: pair[1]).items():
        names = ", ".join(name for name, _ in pairs)
        lines.append(note if len(pairs) == len(reports) else f"{names}: {note}")
    return lines
