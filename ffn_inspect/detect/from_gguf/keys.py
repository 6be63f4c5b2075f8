"""The metadata of a GGUF file, as its architecture sees it."""

import json
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.catalog.llama_cpp import Graph, graph_for
from ffn_inspect.detect.config import Config, is_number
from ffn_inspect.detect.evidence import Evidence
from ffn_inspect.wording import printable


class Keys(Struct, frozen=True):
    """Keys are given without the architecture's name before them: `block_count` for `llama.block_count`."""

    metadata: Config
    architecture: str | None
    graph: Graph | None

    def path(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def has(self, key: str) -> bool:
        return self.path(key) in self.metadata

    def get(self, key: str, layer: int | None = None) -> Any:
        """A list has a value for each layer."""
        value = self.metadata.get(self.path(key))
        if isinstance(value, list) and layer is not None:
            return value[layer] if layer < len(value) else None
        return value

    def count(self, key: str, layer: int | None = None) -> int | None:
        value = self.get(key, layer)
        return value if type(value) is int and is_number(value) and value >= 0 else None

    def quoted(self, key: str) -> str:
        if isinstance(self.get(key), list):
            return f"{self.path(key)} (by layer)"
        return printable(f"{self.path(key)} = {json.dumps(self.get(key)):.40}")

    def evidence(self, key: str) -> Evidence:
        return Evidence("key", self.quoted(key), self.path(key))

    def ignored(self, key: str) -> Evidence:
        return Evidence("ignored_key", f"{self.quoted(key)} is ignored here", self.path(key))

    @property
    def mtp_layers(self) -> range:
        """They are the last of `block_count`."""
        depth = self.count("block_count") or 0
        return range(max(depth - (self.count("nextn_predict_layers") or 0), 0), depth)

    @property
    def has_deeper_decoder(self) -> bool:
        """`block_count` is then not the number of layers, which the rules about a known architecture rely on."""
        return (self.count("decoder_block_count") or 0) > (self.count("block_count") or 0)

    @property
    def why_unknown(self) -> str:
        if not self.architecture:
            return "the file names no general.architecture"
        if self.has_deeper_decoder:
            return f"the catalog does not cover a {self.architecture} whose decoder is deeper than its encoder"
        return f"the catalog has no row for llama.cpp's {self.architecture}, whose code decides it"


def keys_of(metadata: Config) -> Keys:
    name = metadata.get("general.architecture")
    architecture = printable(name[:200]) if isinstance(name, str) and name else None
    keys = Keys(metadata, architecture, graph_for(architecture))
    return replace(keys, graph=None) if keys.has_deeper_decoder else keys
