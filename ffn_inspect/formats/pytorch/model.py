"""A model in PyTorch files."""

import re
from collections.abc import Collection
from functools import partial

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.documents import CONFIG
from ffn_inspect.formats.interface import StoredModel
from ffn_inspect.formats.sharded.container import Container, Shard
from ffn_inspect.formats.sharded.model import find_model_in
from ffn_inspect.progress import Progress
from ffn_inspect.sources.locate import Location
from ffn_inspect.sources.source import Source

# Optimizers, projectors and other libraries' weights have these suffixes too, so only a model's usual names count.
_WEIGHT_FILE = r"(diffusion_)?pytorch_model([._-].*)?\.bin|consolidated\.pth?"
_LONE_FILE = r"model\.pth?"  # no loader of a config.json reads it, so beside one it can be anything
_FIRST_RANK, _SECOND_RANK = "consolidated.00.pth", "consolidated.01.pth"
_RANK = r"consolidated\.[0-9]+\.pth"


def find_model(location: Location, thorough: bool, progress: Progress) -> StoredModel | None:
    if location.source.exists(_SECOND_RANK) and re.fullmatch(_RANK, location.file or ""):
        raise InspectError(
            f"{location.name} holds one tensor-parallel rank's slice of each weight, and slices are not joined",
            "give its folder, for what the config there can tell",
        )
    return find_model_in(container_for(location.source, thorough), location, thorough, progress)


def container_for(source: Source, thorough: bool) -> Container:
    only_rank = () if source.exists(_SECOND_RANK) else (_FIRST_RANK,)
    names = _WEIGHT_FILE if source.exists(CONFIG) else f"{_WEIGHT_FILE}|{_LONE_FILE}"
    return Container(
        title="PyTorch",
        suffixes=(".bin", ".pt", ".pth"),
        usual_files=("pytorch_model.bin", "diffusion_pytorch_model.bin", *only_rank),
        weight_file=re.compile(names),
        read_shard=partial(_read_shard, thorough=thorough),
        tensor_names=_tensor_names,
    )


# The parsers are imported only once there is a file for them.


def _read_shard(source: Source, file: str, without: frozenset[str], thorough: bool) -> Shard:
    from ffn_inspect.formats.pytorch.shard import read_shard

    return read_shard(source, file, without, thorough)


def _tensor_names(source: Source, file: str) -> Collection[str]:
    from ffn_inspect.formats.pytorch.shard import read_contents

    return read_contents(source, file).views
