"""The types in which a GGUF file stores its FFNs. A "Q4_K_M" file mixes several, by matrix and by layer."""

from collections.abc import Iterator
from typing import Any

from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.groups import by_key
from ffn_inspect.views.document import Labelled, Section
from ffn_inspect.views.facts import ROLE_WORDS
from ffn_inspect.wording import ranges


def stored_types(inspection: Inspection) -> list[dict[str, Any]]:
    """One record for each type that each matrix of each role has. There are none for other formats."""
    if inspection.checkpoint.format != "gguf":
        return []
    layers: dict[tuple[str, str, str, str], list[int]] = {}
    for ffn in inspection.layer_ffns:
        for matrix, projection in ffn.projections.items():
            layers.setdefault((ffn.stack, ffn.role, matrix, projection.weight.values.dtype), []).append(ffn.layer)
    return [
        {"stack": stack, "role": role, "matrix": matrix, "type": dtype, "layers": own}
        for (stack, role, matrix, dtype), own in layers.items()
    ]


def storage_sections(inspection: Inspection) -> Iterator[Section]:
    rows = []
    for (stack, role), of_role in by_key(stored_types(inspection), lambda row: (row["stack"], row["role"])).items():
        texts = {matrix: _types_text(types) for matrix, types in by_key(of_role, lambda row: row["matrix"]).items()}
        owner = f"{stack} {ROLE_WORDS[role]}" if len(inspection.stacks) > 1 else ROLE_WORDS[role]
        rows += [(f"{owner} {', '.join(alike)}", text) for text, alike in by_key(texts, texts.__getitem__).items()]
    if rows:
        yield Section("Stored as", [Labelled(rows)])


def _types_text(types: list[dict[str, Any]]) -> str:
    if len(types) == 1:
        return str(types[0]["type"])
    return "; ".join(f"{row['type']} in {ranges(row['layers'], most=len(row['layers']))}" for row in types)
