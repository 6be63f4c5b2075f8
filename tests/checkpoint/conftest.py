import numpy as np
import pytest

from fixtures.checkpoints import write_checkpoint


@pytest.fixture
def tensors():
    """Two layers of twelve experts, each tensor with values of its own."""
    names = [
        f"layers.{n}.mlp.experts.{e}.{role}.weight" for n in range(2) for e in range(12) for role in ("up", "down")
    ]
    random = np.random.default_rng(0)
    return {name: random.normal(size=(4, 8)).astype("float32") for name in ["embed.weight", *names]}


@pytest.fixture
def folder(tmp_path, tensors):
    return write_checkpoint(tmp_path / "model", {"model_type": "any"}, tensors, shards=3)
