"""Verify a tiny checkpoint of every catalog type, and give the share that verifies."""

from collections import Counter
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from ffn_inspect.detect.catalog import entry_for
from tools.census.sweep import options, sweep


def verify(saved: Path | None, model_type: str) -> tuple[str, str]:
    """The status, and what the first block with that status says."""
    from ffn_inspect import InspectError, verify_model
    from fixtures.tiny import save

    _make_timm_usable()
    with TemporaryDirectory() as scratch:
        folder = (saved or Path(scratch)) / model_type
        if not folder.exists():
            save(model_type, folder)
        try:
            verification = verify_model(folder, device="cpu")
        except InspectError as error:
            return "unconfirmed", error.message
    first = next(verdict for verdict in verification.blocks if verdict.status == verification.status)
    return first.status, f"{first.name} ({first.part}): {first.mistake or first.reason or first.errors}"


def _make_timm_usable() -> None:
    """gemma3n's vision tower is one of its models. transformers also asks for torchvision, which none of them needs."""
    if not find_spec("timm"):
        return
    from transformers.utils import import_utils

    from fixtures.libraries import import_timm

    import_timm()
    import_utils.is_timm_available.cache_clear()
    with patch.object(import_utils, "is_torchvision_available", return_value=True):
        import_utils.is_timm_available()  # the answer is cached


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--saved", type=Path, help="keep the tiny checkpoints in this folder, for the next run")
    arguments = parser.parse_args()
    from fixtures.tiny import model_types

    types = arguments.types or [model_type for model_type in model_types() if entry_for(model_type)]
    counts: Counter[str] = Counter()
    for model_type, (status, detail) in sweep(partial(verify, arguments.saved), types, arguments.jobs):
        counts[status] += 1
        if status != "verified":
            print(f"{model_type}: {status}: {detail}", flush=True)
    print(f"verified: {counts['verified']} of {len(types)} ({counts['verified'] / len(types):.1%})")
    print(
        f"unconfirmed: {counts['unconfirmed']}, mismatch: {counts['mismatch']}, failed: {len(types) - counts.total()}"
    )


if __name__ == "__main__":
    main()
