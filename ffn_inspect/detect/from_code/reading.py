"""Find the code that a config's `auto_map` names, and read the class that fits the checkpoint. A failure is a note."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.config import Config, part_of
from ffn_inspect.detect.evidence import Evidence, key_evidence
from ffn_inspect.detect.from_code.documents import Documents
from ffn_inspect.detect.from_code.files import LARGEST_FILE, Files
from ffn_inspect.detect.from_code.found import Code, CodeFfn, Tower, UnreadableCodeError
from ffn_inspect.detect.from_code.interpreter import Interpreter
from ffn_inspect.detect.from_code.interpreter.values import (
    FAULTS,
    RaisedError,
)
from ffn_inspect.detect.from_code.model import class_named, classes_of, read_class, settings_of
from ffn_inspect.detect.from_code.runtime import at_full_speed
from ffn_inspect.detect.from_code.unreached import Tensors, matched_by_names, unreached_layers
from ffn_inspect.detect.names import matrix_name
from ffn_inspect.errors import InspectError
from ffn_inspect.progress import no_progress
from ffn_inspect.sources.locate import locate
from ffn_inspect.sources.source import Source
from ffn_inspect.wording import printable

_MOST_CLASSES = 3


def read(checkpoint: Checkpoint) -> Code:
    references = _model_references(checkpoint.config)
    try:
        source, notes, doubts = _source_of(checkpoint.source, references[0] if references else "")
    except UnreadableCodeError as error:
        return Code(notes=(_note(str(error)),))
    except InspectError as error:
        return Code(notes=(_note(error.message),))
    files = Files(source, Documents(checkpoint.source, source, checkpoint.config))
    code = _attempt(lambda: _best_fitting(checkpoint, files, references))
    matched = {}
    if references and (layers := unreached_layers(checkpoint.weights, code)):
        matched = _attempt(lambda: _matched(checkpoint.config, source, files, references[0], layers)).ffns
    notes += tuple(files.documents.notes)
    if code.has_tied_ffns:
        notes += ("the code gives one FFN to several layers, and a checkpoint may hold it in only one of them",)
    failures = tuple(_note(cause, is_partly_read=bool(matched)) for cause in code.notes)
    code = replace(code, ffns=code.ffns | matched, notes=failures)
    quote = cache(partial(key_evidence, checkpoint.config))
    ffns = {down: _with_keys_quoted(ffn, quote).doubted(doubts) for down, ffn in code.ffns.items()}
    towers = tuple(tower.doubted(doubts) for tower in code.towers)
    return replace(code, ffns=ffns, towers=towers, notes=(*code.notes, *notes) if ffns or towers else code.notes)


def _attempt(reading: Callable[[], Code]) -> Code:
    try:
        return at_full_speed(reading)
    except (UnreadableCodeError, RaisedError) as error:
        return _unread(str(error))
    except InspectError as error:
        return _unread(error.message)
    except RecursionError:
        return _unread("it is nested too deeply")
    except FAULTS:
        return _unread("it uses a value in a way that the reader does not follow")


def _unread(cause: str) -> Code:
    """Until `read` returns, a note is only the cause of a failure."""
    return Code(notes=(cause,))


def _note(cause: str, is_partly_read: bool = False) -> str:
    outcome = "read only in part" if is_partly_read else "not read"
    return printable(f"the model's own code was {outcome}: {cause[:300]}")


def _matched(config: Config, source: Source, files: Files, reference: str, layers: dict[Tensors, list[str]]) -> Code:
    def text_of(file: str) -> str:
        return source.peek(file, 0, LARGEST_FILE)[0].decode("utf-8-sig")

    machine = Interpreter(files, shares_modules=False, shares_layers=False)
    class_named(machine, reference)  # its file leads to all the others
    settings = None
    with suppress(UnreadableCodeError, RaisedError):
        _, config_class = classes_of(machine, config, reference)
        settings = settings_of(machine, config, config_class)
    return Code({ffn.down: ffn for ffn in matched_by_names(machine, layers, text_of, settings)})


def _model_references(config: Config) -> list[str]:
    """Such as `modeling_x.XForCausalLM`. The class that saved the checkpoint is first."""
    entries = part_of(config, ("auto_map",)).items()
    references = [value for key, value in entries if key.startswith("AutoModel") and isinstance(value, str)]
    saved = str(config.get("architectures"))
    return sorted(dict.fromkeys(references), key=lambda reference: f"'{reference.rpartition('.')[2]}'" not in saved)


def _source_of(source: Source, reference: str) -> tuple[Source, tuple[str, ...], tuple[str, ...]]:
    """Where the files are, with a note and a doubt if that needs saying. `org/name--file.Class` is elsewhere."""
    repository, _, name = reference.rpartition("--")
    if not repository or repository == source.repo_id:
        return source, (), ()
    repository = printable(repository[:200])
    if source.repo_id and repository.count("/") == 1:
        other = locate(f"hf://{repository}", None, None, no_progress).source
        return other, (f"the code is that of {repository} at {other.commit}, which the config does not pin",), ()
    if not source.exists(f"{name.partition('.')[0]}.py"):
        raise UnreadableCodeError(f"it is in {repository}")
    return source, (), (f"a copy of the code was read, but the config names the one in {repository}",)


def _best_fitting(checkpoint: Checkpoint, files: Files, references: list[str]) -> Code:
    stored = {matrix_name(weight.name) for weight in checkpoint.weights}
    causes: list[str] = []
    gaps: list[str] = []
    towers: tuple[Tower, ...] = ()
    for reference in references[:_MOST_CLASSES]:
        code = read_class(files, checkpoint.config, reference, stored)
        if code.ffns:
            return code
        causes += code.notes
        gaps += code.gaps
        towers = towers or code.towers
    if any(tower.library == "timm" for tower in towers):
        return Code(towers=towers)
    return replace(_unread(": ".join(["no FFN was found in it", *causes[:1]])), gaps=tuple(gaps), towers=towers)


def _with_keys_quoted(ffn: CodeFfn, quote: Callable[[str], Evidence]) -> CodeFfn:
    evidence = tuple(quote(each.key) if each.key else each for each in ffn.decision.evidence)
    return replace(ffn, decision=replace(ffn.decision, evidence=evidence))
