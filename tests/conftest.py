import json
import os
from typing import NamedTuple

import pytest
from hypothesis import settings

from ffn_inspect.cli.app import main

if "PYTEST_XDIST_WORKER" in os.environ:  # there is a worker for each core, and torch's threads would fight over them
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--stand-in-cuda", action="store_true", help="run only the cuda tests, on a stand-in for a GPU")


def pytest_configure(config):
    if config.option.stand_in_cuda:
        from fixtures.stand_in_cuda import install

        install()
        config.option.markexpr = "cuda"  # the stand-in changes torch for the process, so the other tests stay out


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process, at 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny checkpoint that transformers wrote. It is shared: copy it before changing it."""
    from fixtures.tiny import model_types, save

    folders = {}

    def folder_of(model_type, **overrides):
        if model_type not in model_types():
            pytest.skip(f"this transformers has no {model_type}")
        key = model_type, repr(overrides)
        if key not in folders:
            folder = tmp_path_factory.mktemp(model_type)
            save(model_type, folder, **overrides)
            folders[key] = folder
        return folders[key]

    return folder_of


@pytest.fixture(scope="session")
def _hub_is_reachable():
    from huggingface_hub import model_info
    from huggingface_hub.utils import httpx

    try:
        model_info("google-t5/t5-small", timeout=15)
    except (OSError, httpx.HTTPError):
        return False
    return True


@pytest.fixture(autouse=True)
def _skip_what_cannot_run(request):
    if request.node.get_closest_marker("hub") and not request.getfixturevalue("_hub_is_reachable"):
        pytest.skip("the Hub is unreachable")
    if request.node.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
