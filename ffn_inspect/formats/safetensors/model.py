"""A model in safetensors files."""

import re

from ffn_inspect.formats.interface import StoredModel
from ffn_inspect.formats.safetensors.header import read_shard, tensor_names
from ffn_inspect.formats.sharded.container import Container
from ffn_inspect.formats.sharded.model import find_model_in
from ffn_inspect.progress import Progress
from ffn_inspect.sources.locate import Location

SAFETENSORS = Container(
    title="safetensors",
    suffixes=(".safetensors",),
    usual_files=("model.safetensors", "diffusion_pytorch_model.safetensors", "consolidated.safetensors"),
    # All but adapters and the resource forks that macOS leaves.
    weight_file=re.compile(r"(?!adapter_model|\.).*\.safetensors", re.DOTALL),
    rivals=("pytorch_model.bin", "pytorch_model.bin.index.json", "diffusion_pytorch_model.bin"),
    read_shard=read_shard,
    tensor_names=tensor_names,
)


def find_model(location: Location, thorough: bool, progress: Progress) -> StoredModel | None:
    return find_model_in(SAFETENSORS, location, thorough, progress)
