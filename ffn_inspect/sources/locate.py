"""What a MODEL string means: a place on this machine, or a repository on the Hub."""

import re
from pathlib import Path

from msgspec import Struct

from ffn_inspect.errors import InspectError
from ffn_inspect.progress import Progress
from ffn_inspect.sources.folder import Folder
from ffn_inspect.sources.snapshots import commit_of, find_snapshot, is_cache_entry, repo_id_of
from ffn_inspect.sources.source import Source, stays_inside


class Location(Struct, frozen=True):
    name: str
    source: Source
    file: str | None = None  # if MODEL named one
    tag: str | None = None  # the quantization in `org/name:Q4_K_M`


def locate(model: str, revision: str | None, subfolder: str | None, progress: Progress) -> Location:
    subfolder = "/".join(part for part in (subfolder or "").split("/") if part not in ("", "."))
    if subfolder and not stays_inside(subfolder):
        raise InspectError(f"--subfolder {subfolder} leads outside the model")
    if not model.strip():
        raise InspectError("MODEL is empty", "give a Hub id such as openai-community/gpt2, or a folder")
    try:
        path = Path(model).expanduser()
        if path.exists():
            return _locate_path(model, path, revision, subfolder)
    except (OSError, RuntimeError) as error:
        raise InspectError(f"cannot read {model:.200}: {getattr(error, 'strerror', error)}") from error
    return _locate_on_hub(model, revision, subfolder, progress)


def _locate_path(model: str, path: Path, revision: str | None, subfolder: str) -> Location:
    if is_cache_entry(path):
        model = repo_id_of(path)
        path = find_snapshot(path, revision)
        revision = None
    commit = commit_of(path)
    if revision and revision != commit:
        raise InspectError(f"--revision is for models on the Hub, and {model} is a local path")
    if not path.is_dir():
        if subfolder:
            raise InspectError(f"--subfolder is for a folder or repository, and {model} is a file")
        if not path.is_file():
            raise InspectError(f"{model} is neither a folder nor a regular file")
        return Location(model, Folder(path.parent, commit), path.name)
    if not (path / subfolder).is_dir():
        raise InspectError(f"{model} has no folder {subfolder}")
    return Location(_joined(model.rstrip("/") or model, subfolder), Folder(path / subfolder, commit))


_PART = r"\w(?:[\w.-]{0,94}\w)?"
_REPO = rf"(?P<repo>(?:{_PART}/)??{_PART})"
_ID = rf"{_REPO}(?:@(?P<revision>[^@\s]+))?"
_URL_PATH = rf"{_REPO}(?:/(?:tree|blob|resolve|raw|commit)/(?P<revision>refs/pr/\d+|[^/]+)(?:/(?P<path>.*))?)?"
_URI = rf"hf://(?:models/)?(?P<repo>{_PART}(?:/{_PART})?)(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
_TAGGED = r"(?P<name>[^?#]*[^/]/[^/:?#]+):(?P<tag>\w[\w.-]*)"
_HUB_URL = r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/"
_FILE_ENDINGS = (".json", ".safetensors")


def _locate_on_hub(model: str, revision: str | None, subfolder: str, progress: Progress) -> Location:
    from urllib.parse import unquote

    tagged = re.fullmatch(_TAGGED, model, re.ASCII)
    tag = tagged["tag"] if tagged else None
    parts = _parse_hub_name(tagged["name"] if tagged else model)
    repo_id = parts["repo"]
    own_revision = unquote(parts["revision"] or "")
    path = unquote(parts.get("path") or "")
    if own_revision and revision and own_revision != revision:
        raise InspectError(f"MODEL names revision {own_revision}, but --revision names {revision}")
    file = None
    if path.lower().endswith((*_FILE_ENDINGS, ".bin", ".pt", ".pth", ".gguf", ".md")):
        path, _, file = path.rpartition("/")
    folder = _joined(path, subfolder)
    if folder and not stays_inside(folder):
        raise InspectError(f"{model} leads outside its repository")
    from ffn_inspect.sources.hub import open_repository

    source = open_repository(repo_id, revision or own_revision or "main", folder, progress)
    if file and not source.exists(file):
        raise InspectError(f"{repo_id} has no file {_joined(folder, file)}")
    if folder and not source.list_files():
        raise InspectError(f"{repo_id} has no folder {folder}")
    if file and tag:
        raise InspectError(f"MODEL names both a file and :{tag}", "give one of them")
    name = _joined(repo_id, folder, file or "")
    return Location(f"{name}:{tag}" if tag else name, source, file, tag)


def _parse_hub_name(model: str) -> dict[str, str]:
    is_url = "://" in model or re.match(_HUB_URL, model)
    if not is_url:
        found = None if model.lower().endswith(_FILE_ENDINGS) else re.fullmatch(_ID, model, re.ASCII)
    elif model.startswith("hf://"):
        found = re.fullmatch(_URI, model.rstrip("/"), re.ASCII)
    else:
        from huggingface_hub import constants

        address = re.split("[?#]", model)[0].rstrip("/")
        found = re.fullmatch(rf"(?:{_HUB_URL}|{re.escape(constants.ENDPOINT)}/){_URL_PATH}", address, re.ASCII)
    if found and "--" not in found["repo"] and ".." not in found["repo"]:
        return found.groupdict()
    if is_url:
        # Credentials and signatures in a URL stay out of the message.
        shown = re.sub(r"(?<=://)[^/]*@|[?#].*", "", model)
        raise InspectError(f"{shown} is not the URL of a model on the Hub", "for a mirror, set HF_ENDPOINT to it")
    raise InspectError(f"no such file or folder: {model}", "MODEL is a local path, or a Hub id such as org/name")


def _joined(*parts: str) -> str:
    return "/".join(filter(None, parts))
