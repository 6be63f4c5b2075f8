import json
from functools import partial

import pytest
from safetensors.torch import load_file

from fixtures.checkpoints import write_checkpoint
from fixtures.own_repository import write_repository


@pytest.fixture
def altered(tmp_path):
    """A copy of a checkpoint. `tensors` changes the dict of tensors in place, and the keywords go into the config."""

    def copy(folder, tensors=None, **settings):
        stored = load_file(folder / "model.safetensors")
        if tensors:
            tensors(stored)
        config = json.loads((folder / "config.json").read_text()) | settings
        return write_checkpoint(tmp_path / "altered", config, stored)

    return copy


@pytest.fixture
def repository(tmp_path):
    return partial(write_repository, tmp_path / "repository")
