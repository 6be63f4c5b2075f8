"""A model in one GGUF file, or in all the parts of a split one. Its metadata serves as its config."""

from collections.abc import Iterator

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.gguf.choice import chosen_file, parts_of
from ffn_inspect.formats.gguf.header import MOST_TENSORS, Header, read_header
from ffn_inspect.formats.gguf.metadata import Metadata
from ffn_inspect.formats.interface import StoredModel
from ffn_inspect.formats.problems import Problem, UnreadableError
from ffn_inspect.progress import Progress
from ffn_inspect.sources.locate import Location
from ffn_inspect.sources.source import Source

_ALL_PARTS = "fetch all parts of one conversion, under the names that llama-gguf-split gave them"


def find_model(location: Location, thorough: bool, progress: Progress) -> StoredModel | None:
    chosen = chosen_file(location)
    if not chosen:
        return None
    parts = parts_of(chosen)
    headers: list[Header] = []
    problems: list[Problem] = []
    count = 0
    for done, outcome in enumerate(location.source.map(lambda file: _read_part(location.source, file), parts), 1):
        progress("reading headers", done, len(parts))
        if isinstance(outcome, Problem):
            problems.append(outcome)
            continue
        headers.append(outcome)
        problems += outcome.problems
        count += len(outcome.file.tensors)
        if count > MOST_TENSORS:
            raise InspectError(f"{location.name} has more than {MOST_TENSORS:,} tensors, which is the limit")
    has_first = bool(headers) and headers[0].file.file == parts[0]
    metadata = headers[0].metadata if has_first else {}
    _refuse_other_contents(location, metadata)
    problems += _faults_of_split(headers, parts)
    notes = []
    if len(parts) > 1:
        notes.append(f"read {parts[0]} with the rest of its {len(parts)} parts")
    elif not location.file:
        notes.append(f"read {chosen}")
    return StoredModel(
        format="gguf",
        config=_as_config(metadata),
        config_file=parts[0] if has_first else None,
        files=[header.file for header in headers],
        notes=notes,
        problems=problems,
    )


def _read_part(source: Source, file: str) -> Header | Problem:
    if not source.exists(file):
        return Problem("missing_shard", file, f"{file} is missing", _ALL_PARTS, fatal=True)
    try:
        return read_header(source, file)
    except UnreadableError as error:
        return error.problem


def _refuse_other_contents(location: Location, metadata: Metadata) -> None:
    kind = metadata.get("general.type")
    if kind in ("adapter", "imatrix"):
        raise InspectError(f"{location.name} is an {kind}, not a whole model", "inspect the model that it is for")


def _as_config(metadata: Metadata) -> Metadata:
    """Every key of GGUF's has a dot. One without would pass for a key of a config.json."""
    return {key: value for key, value in metadata.items() if "." in key and not key.startswith("tokenizer.")}


def _faults_of_split(headers: list[Header], parts: list[str]) -> Iterator[Problem]:
    holders: dict[str, str] = {}
    for header in headers:
        file, count = header.file.file, header.metadata.get("split.count") or 1
        if len(parts) == 1 and count != 1:
            message = f"{file} is one of {count!s:.20} parts, but its name does not lead to the others"
            yield Problem("missing_shard", file, message, _ALL_PARTS, fatal=True)
            return
        if (header.metadata.get("split.no", 0), count) != (parts.index(file), len(parts)):
            message = f"{file} is not the part that its name says, by its split.no and split.count"
            yield Problem("inconsistent_header", file, message, _ALL_PARTS, fatal=True)
            return
        for tensor in header.file.tensors:
            if holders.setdefault(tensor.name, file) != file:
                message = f"{file} and {holders[tensor.name]} both hold {tensor.name}"
                yield Problem("inconsistent_header", file, message, _ALL_PARTS, fatal=True)
                return
    if len(headers) == len(parts) > 1:
        promised = headers[0].metadata.get("split.tensors.count", len(holders))
        if promised != len(holders):
            message = f"{parts[0]} promises {promised!s:.20} tensors, but the parts hold {len(holders):,}"
            yield Problem("inconsistent_header", parts[0], message, _ALL_PARTS, fatal=True)
