"""Rank layers by their output error on the inputs that real text gives them in A's model. Only this needs torch."""

from os import PathLike

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.activations.session import Session, Settings, Text, open_text, require_positive, run_session
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.diff.on_text.results import TextErrors
from ffn_inspect.diff.pairing import Pairing
from ffn_inspect.errors import InspectError, require_verify_extra
from ffn_inspect.progress import Progress


class TextRequest(Struct, frozen=True):
    text: Text
    settings: Settings


def text_request(
    file: str | PathLike[str] | None,
    headers_only: bool,
    *,
    tokens: int | None,
    device: str | None,
    trust_remote_code: bool,
) -> TextRequest | None:
    """Refuse what can be refused before either model is opened."""
    if file is None:
        if tokens is not None or device is not None:
            raise InspectError("--tokens and --device have no effect without --text", "add --text FILE")
        return None
    if headers_only:
        raise InspectError("--text needs the weights, and --headers-only reads none", "give one of the two")
    require_verify_extra("diff --text")
    require_positive(tokens=tokens)
    return TextRequest(open_text(file), Settings(tokens=tokens, device=device, trust_remote_code=trust_remote_code))


def errors_on_text(
    request: TextRequest, a: Inspection, b: Inspection, pairing: Pairing, progress: Progress
) -> TextErrors:
    if not b.checkpoint.weights:
        raise InspectError(f"{b.checkpoint.name} has no weights to run")

    def measure(session: Session) -> TextErrors:
        from ffn_inspect.diff.on_text.run import compare_on_text

        return compare_on_text(session, request, a, b, pairing, progress)

    errors, notes = run_session(a, request.text, request.settings, measure, progress)
    return replace(errors, notes=(*notes, *errors.notes))
