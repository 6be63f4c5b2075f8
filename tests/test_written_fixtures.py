"""The stored output of the quantization tools agrees with the recipes that are said to have written it."""

import json

from fixtures.written import Written, names
from tools.quantizers.recipes import RECIPES


def test_every_fixture_was_written_by_its_recipe():
    assert names() == sorted(RECIPES)
    for name, recipe in RECIPES.items():
        written = Written(name)
        assert written.provenance["tool"] == recipe.tool, name
        assert written.provenance["settings"] == json.loads(json.dumps(recipe.settings)), name
        assert written.source.name == f"source-{recipe.source}", name
        assert written.expected()["output"].shape == written.source.expected()["output"].shape, name
