"""Change a tiny model's config, and see what each of its FFNs computes then."""

import copy
import json
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ffn_inspect.detect.config import Config, part_of
from ffn_inspect.detect.names import pattern_of
from ffn_inspect.forms import Form
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS
from tools.census.observe import Chain, Observed, build_to_observe, find_chains, observe

DELETED = object()

Forms = dict[str, Form | None]  # by place; `None` where no form fits, or the layers of one place differ


def leaves(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value that is not a dictionary, by its dotted path."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        elif "." not in key:
            yield f"{prefix}{key}", value


def changed(config: Config, changes: dict[str, Any]) -> Config:
    config = copy.deepcopy(config)
    for path, value in changes.items():
        *scope, key = path.split(".")
        part = part_of(config, tuple(scope))
        if value is DELETED:
            part.pop(key, None)
        else:
            part[key] = value
    return config


def place_of(chain: Chain) -> str:
    """What the FFNs of one kind have in common, in every layer and every expert."""
    module, _, last = chain.narrowing.removesuffix(".weight").rpartition(".")
    return f"{pattern_of(module.replace('expert_', ''))}.{last}"


class Trials:
    """Experiments on one config, whose changes leave the FFNs where they are."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.model = build_to_observe(config)
        self.observed: list[Observed] = observe(self.model, find_chains(self.model))
        self.base = _forms(self.observed)
        # The first and last layer of each place stand for the others.
        chains = [seen.chain for seen in self.observed]
        self._chains = {c: None for order in (chains, chains[::-1]) for c in {place_of(c): c for c in order}.values()}
        clamped = {form for form in self.base.values() if form and form.limit and not form.alpha}
        self._hints = [replace(form, activation=name) for form in clamped for name in FIXED_ACTIVATIONS]
        self._results: dict[str, Forms | None] = {}

    def forms(self, changes: dict[str, Any], hints: Iterable[Form] = ()) -> Forms | None:
        """`None` if transformers refuses the changed config."""
        config = changed(self.config, changes)
        if config == self.config:
            return self.base
        key = json.dumps(config, sort_keys=True)
        if key not in self._results:
            try:
                self._results[key] = _forms(observe(build_to_observe(config), self._chains, [*self._hints, *hints]))
            except Exception:  # validation raises many kinds of error
                self._results[key] = None
        return self._results[key]


def _forms(observed: list[Observed]) -> Forms:
    forms: Forms = {}
    for seen in observed:
        place = place_of(seen.chain)
        forms[place] = seen.form if forms.get(place, seen.form) == seen.form else None
    return forms
