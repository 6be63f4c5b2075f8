"""Find a repository's model code, and fetch it with the files that it imports. Nothing is run here."""

import ast
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from posixpath import basename, dirname, join

from msgspec import Struct

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.config import part_of, scopes
from ffn_inspect.detect.from_code.documents import may_be_a_config
from ffn_inspect.errors import InspectError
from ffn_inspect.sources.source import Source

_MOST_FILES = 500
_MOST_FOLDERS = 50
_MOST_DOCUMENTS = 50
_NEVER_LOCAL = {*sys.stdlib_module_names, "torch", "transformers"}


class Script(Struct, frozen=True):
    """A model outside transformers' conventions: `model.py` in a subfolder, with its arguments in a file beside it."""

    file: str
    arguments_file: str


def find_script(source: Source) -> Script | None:
    folders = [name for name in source.list_files() if name.endswith("/")]
    for folder in sorted(folders, key=lambda name: name != "inference/")[:_MOST_FOLDERS]:
        if source.exists(f"{folder}model.py"):
            settings = [name for name in source.list_files(folder[:-1]) if name.endswith(".json")]
            usual = [name for name in settings if name in ("config.json", "params.json")]
            if len(usual or settings) == 1:
                return Script(f"{folder}model.py", folder + (usual or settings)[0])
    return None


def adapter_configs(source: Source) -> list[str]:
    """Those of PEFT adapters in the folders of `adapters/`, which a `from_pretrained` may read."""
    folders = [name for name in source.list_files("adapters") if name.endswith("/")][:_MOST_FOLDERS]
    return list(filter(source.exists, (f"adapters/{folder}adapter_config.json" for folder in folders)))


def class_location(source: Source, target: str) -> tuple[str, str]:
    """The file and the class that an entry of `auto_map` names."""
    repository, _, dotted = target.rpartition("--")
    module, _, name = dotted.rpartition(".")
    file = f"{module.replace('.', '/')}.py"
    is_copied = source.repo_id is None and source.exists(file)  # `save_pretrained` puts the code beside the weights
    if repository and repository != source.repo_id and not is_copied:
        raise InspectError(f"the config's {target} is in another repository, whose commit is not pinned")
    return file, name


def named_files(checkpoint: Checkpoint) -> Iterator[str]:
    """Those of this repository that hold the classes of a model or a config, at any depth of the config."""
    for scope in scopes(checkpoint.config):
        for kind, target in part_of(checkpoint.config, (*scope, "auto_map")).items():
            if kind.startswith(("AutoModel", "AutoConfig")):
                yield class_location(checkpoint.source, str(target).rpartition("--")[2])[0]


def file_of(source: Source, module: str) -> str | None:
    """`module` is a path without a suffix."""
    return next((file for file in (join(module, "__init__.py"), f"{module}.py") if source.exists(file)), None)


def local_module(source: Source, importer: str, name: str, level: int) -> str | None:
    """The path, without a suffix, that an import leads to if that lies within the repository."""
    words, folder = name.split(".") if name else [], dirname(importer)
    if level:
        parents = folder.split("/") if folder else []
        return None if level - 1 > len(parents) else "/".join(parents[: len(parents) - level + 1] + words)
    if words[0] in _NEVER_LOCAL:
        return None
    for root in (folder, ""):
        module = join(root, *words)
        if file_of(source, module) or any(file.endswith(".py") for file in source.list_files(module)):
            return module
    return None


def fetch(source: Source, entries: Iterable[str], others: Iterable[str]) -> tuple[Path, dict[str, ast.Module]]:
    """A folder that holds them all, and the parsed code by file. One that does not parse fails when it is imported."""
    trees: dict[str, ast.Module] = {}
    seen: set[str] = set()
    wanted = {file for file in entries if source.exists(file)}
    while wanted:
        seen |= wanted
        if len(seen) > _MOST_FILES:
            raise InspectError(f"the repository's code imports too many of its files; the limit is {_MOST_FILES}")
        files = sorted(wanted)
        folder = source.local_folder(files)
        for file in files:
            try:
                trees[file] = ast.parse((folder / file).read_bytes(), file)
            except (SyntaxError, ValueError, RecursionError, MemoryError):
                continue
            wanted.update(_imported_files(source, file, trees[file]))
        wanted -= seen
    return source.local_folder([*sorted(seen), *others, *_named_documents(source, trees.values())]), trees


def _named_documents(source: Source, trees: Iterable[ast.Module]) -> list[str]:
    """The JSON files whose names the code spells out, as `open` needs them to be there already."""
    texts = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    names = sorted({basename(text) for text in texts if isinstance(text, str) and may_be_a_config(text)})
    folders = [""]
    for folder in folders:
        inner = [join(folder, name[:-1]) for name in source.list_files(folder) if name.endswith("/")]
        folders += inner[: _MOST_FOLDERS - len(folders)]
    found = (join(folder, name) for folder in folders for name in names)
    return list(islice(filter(source.exists, found), _MOST_DOCUMENTS))


def _imported_files(source: Source, file: str, tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules = [local_module(source, file, alias.name, 0) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = local_module(source, file, node.module or "", node.level)
            modules = [] if module is None else [module, *(join(module, alias.name) for alias in node.names)]
        else:
            continue
        for module in filter(None, modules):
            yield from filter(None, (file_of(source, outer) for outer in with_parents(module)))


def with_parents(module: str) -> list[str]:
    words = module.split("/")
    return ["/".join(words[:depth]) for depth in range(1, len(words) + 1)]
