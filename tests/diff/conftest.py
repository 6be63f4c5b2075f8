import json
from itertools import count

import pytest
from safetensors.torch import load_file

from fixtures.checkpoints import write_checkpoint
from fixtures.hub_fixture import hub  # noqa: F401


@pytest.fixture
def save(tmp_path):
    numbers = count()
    return lambda config, tensors, **more: write_checkpoint(tmp_path / f"m{next(numbers)}", config, tensors, **more)


@pytest.fixture
def load(tiny):
    """The config and tensors that transformers saves for a model type."""

    def read(model_type, **overrides):
        folder = tiny(model_type, **overrides)
        return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")

    return read


class Report(dict):
    code = None

    @property
    def relations(self):
        return {change["relation"] for change in self["changes"]}

    @property
    def findings(self):
        return [change for change in self["changes"] if change["keeps_function"] is False]

    @property
    def found(self):
        return {(change["layer"], change["part"], change["relation"]) for change in self.findings}


@pytest.fixture
def diff(cli, save):
    """Compare two folders, or two `(config, tensors)`. The text view runs too, and has to agree."""

    def run(a, b, *options):
        models = [save(*model) if isinstance(model, tuple) else model for model in (a, b)]
        outcome, shown = cli("diff", *models, *options, "--json"), cli("diff", *models, *options)
        assert outcome.out, outcome.err
        assert shown.code == outcome.code
        assert max(map(len, shown.out.splitlines())) <= 80
        report = Report(outcome.json)
        report.code, report.text = outcome.code, " ".join(shown.out.split())
        print(shown.out)
        return report

    return run
