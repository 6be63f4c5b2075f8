"""The layout of the Hub client's cache: `models--org--name/snapshots/COMMIT`, with `refs` that name commits."""

import re
from pathlib import Path

from ffn_inspect.errors import InspectError
from ffn_inspect.sources.source import stays_inside

COMMIT = "[0-9a-f]{40}"


def is_cache_entry(path: Path) -> bool:
    return path.name.startswith("models--") and (path / "snapshots").is_dir()


def repo_id_of(entry: Path) -> str:
    return entry.name.removeprefix("models--").replace("--", "/")


def commit_of(path: Path) -> str | None:
    """The commit of the snapshot that a path lies in, if it does."""
    found = re.search(rf"/models--[^/]+/snapshots/({COMMIT})(/|$)", path.absolute().as_posix())
    return found[1] if found else None


def find_snapshot(entry: Path, revision: str | None) -> Path:
    """The folder of a revision. By default that of `main`, or the only one."""
    snapshots = {path.name: path for path in (entry / "snapshots").iterdir() if path.is_dir()}
    wanted = revision or "main"
    ref = entry / "refs" / wanted
    commit = ref.read_text(errors="replace").strip() if stays_inside(wanted) and ref.is_file() else wanted
    if commit in snapshots:
        return snapshots[commit]
    if len(snapshots) == 1 and not revision:
        return next(iter(snapshots.values()))
    hint = f"choose one with --revision: {', '.join(sorted(snapshots))}" if snapshots else None
    raise InspectError(f"{entry} has no snapshot of {wanted}", hint)
