"""The JSON files of a model's folder that its code asks for, such as the config of a tower."""

import posixpath
import re

from ffn_inspect.detect.config import Config
from ffn_inspect.formats.documents import CONFIG, read_config
from ffn_inspect.formats.problems import Problem
from ffn_inspect.sources.source import Source
from ffn_inspect.wording import printable

BESIDE_THE_CODE = "<folder>"  # what a `__file__` begins with
LARGEST_DOCUMENT = 200_000
MOST_DOCUMENTS = 16

_LARGE_KINDS = re.compile(r"(vocab|tokenizer|tokens|tokens_map|\.index)\.json$")  # they decide no FFN


def may_be_a_config(file: str) -> bool:
    return file.endswith(".json") and not _LARGE_KINDS.search(file)


class Documents:
    def __init__(self, of_model: Source, of_code: Source, config: Config) -> None:
        self._of_model, self._of_code = of_model, of_code
        on_the_hub = of_model.repo_id and posixpath.join(of_model.repo_id, of_model.subfolder).rstrip("/")
        # What the code may call the model's folder. A loader puts that folder in `_name_or_path`.
        self._names = [name for name in (config.get("_name_or_path"), on_the_hub) if isinstance(name, str)]
        self._read: dict[tuple[Source, str], Config | None] = {}
        self.notes: dict[str, None] = {}  # in their order, each once

    def at(self, path: str) -> Config | None:
        """`None` unless it leads to an object within the folder. A relative path is taken to begin there."""
        root = next((root for root in (BESIDE_THE_CODE, *self._names) if path.startswith(f"{root}/")), "")
        source = self._of_code if root == BESIDE_THE_CODE else self._of_model
        file = posixpath.normpath(path.removeprefix(f"{root}/"))
        if not may_be_a_config(file):
            return None
        if file == CONFIG and root != BESIDE_THE_CODE:  # it may mean that of the model which this one was made from
            return None
        if (source, file) not in self._read and source.exists(file):
            if len(self._read) == MOST_DOCUMENTS:
                self._note(f"the code reads more than {MOST_DOCUMENTS} JSON files, and the later ones were not read")
                return None
            self._read[source, file] = self._content(source, file)
        return self._read.get((source, file))

    def _content(self, source: Source, file: str) -> Config | None:
        if source.leads_outside(file):
            self._note(f"{file} was not read, as it is a link that leaves the model's folder")
            return None
        problems: list[Problem] = []
        keys = read_config(source, file, problems, LARGEST_DOCUMENT)
        if not keys and problems:
            self._note(f"a file that the code reads was left out: {problems[-1].message}")
            return None
        self._note(f"the code reads {file}")
        return keys

    def _note(self, text: str) -> None:
        self.notes[printable(text[:300])] = None
