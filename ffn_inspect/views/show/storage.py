"""How a quantized model stores its FFNs. Many mix several layouts or types, by role, by matrix and by layer."""

from collections.abc import Iterator
from typing import Any

from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.groups import by_key
from ffn_inspect.layouts import storage_of
from ffn_inspect.views.document import Labelled, Section
from ffn_inspect.views.facts import ROLE_WORDS
from ffn_inspect.wording import ranges


def stored_types(inspection: Inspection) -> list[dict[str, Any]]:
    """One record for each way in which each matrix of each role is stored, unless no weight is quantized."""
    checkpoint = inspection.checkpoint
    if checkpoint.format != "gguf" and not any(weight.layout for weight in checkpoint.weights):
        return []
    layers: dict[tuple[str, str, str, str], list[int]] = {}
    for ffn in inspection.layer_ffns:
        for matrix, projection in ffn.projections.items():
            for storage in dict.fromkeys(map(storage_of, projection.matrices)):
                layers.setdefault((ffn.stack, ffn.role, matrix, storage), []).append(ffn.layer)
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
