import json

import pytest
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING

from fixtures.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def tiny(tiny):
    def if_transformers_has_it(model_type, **overrides):
        if model_type not in CONFIG_MAPPING:
            pytest.skip(f"this transformers has no {model_type}")
        return tiny(model_type, **overrides)

    return if_transformers_has_it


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
