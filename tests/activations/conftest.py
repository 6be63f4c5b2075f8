import pytest

from fixtures.hub_fixture import hub  # noqa: F401
from fixtures.readers import with_tokenizer

WORDS = "Twelve geese crossed the weir,\nand the miller's dog counted 11 of them."


@pytest.fixture
def reader(tiny, tmp_path):
    """A tiny model with a tokenizer, in a folder that the test may change."""
    return lambda model_type, **overrides: with_tokenizer(tiny(model_type, **overrides), tmp_path / model_type)


@pytest.fixture
def text(tmp_path):
    file = tmp_path / "text.txt"
    file.write_bytes(WORDS.encode())
    return file
