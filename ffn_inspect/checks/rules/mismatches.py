"""How the rules that set tensors against the config report a mismatch, and what they could not compare."""

from collections.abc import Iterable

from msgspec.structs import replace

from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.places import paths, where
from ffn_inspect.checks.registry import Outcomes
from ffn_inspect.detect.evidence import Origin
from ffn_inspect.detect.layer_ffn import LayerFfn

WRONG_SOURCE = "correct the config, or convert the weights again"


def against(origin: Origin, message: str, places: tuple[str, ...], *, expected: str | int, found: str | int) -> Finding:
    """It is only a warning where the keys may mean something else to the model's code."""
    finding = Finding(message, WRONG_SOURCE, tensors=places, keys=origin.keys, expected=expected, found=found)
    if origin.certain:
        return finding
    hint = f"{WRONG_SOURCE}, unless the model's own code reads the config in another way"
    return replace(finding, hint=hint, severity="warning")


def not_declared(ffns: Iterable[LayerFfn], what: str) -> Outcomes:
    if places := paths(ffn for ffn in ffns if not ffn.mtp):
        yield Skip(f"the config is not known to give the {what} of {where(places)}", partly=True)
