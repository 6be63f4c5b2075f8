"""Score what configs alone declare against the models that transformers builds from them."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from transformers import CONFIG_MAPPING

from ffn_inspect.detect.architecture import architecture_of
from ffn_inspect.detect.config import Config, is_number, lookup
from ffn_inspect.detect.from_config import declared_ffns
from ffn_inspect.detect.layer_ffn import Declared
from fixtures.tiny import tiny_config
from tools.census.sizes_built import Built, built_sites, forget_builds, resized
from tools.census.sweep import options, sweep
from tools.census.trials import DELETED, leaves

CONDITIONS = ("tiny", "full size", "keys changed", "keys deleted")
ROUNDS = 2

_FIELDS = ("hidden_size", "intermediate_size", "experts", "biases")
_SIZE_KEY = re.compile(r"size|dim|d_model|d_ff|inner|embd|ratio|mult|expert|layer|depth|bias|dense|moe|mlp|ffn|glu")
_COSTLY_KEY = re.compile(r"image_size|patch|vocab|kernel|window")


class Outcome(NamedTuple):
    wrong: list[str]  # values that were certain, or labelled `catalog`
    is_complete: bool  # every FFN was declared, with all of its values, and rightly


def score(model_type: str) -> dict[str, list[Outcome]]:
    """By condition, for each config that transformers accepts and that has an FFN."""
    forget_builds()
    outcomes: dict[str, list[Outcome]] = {condition: [] for condition in CONDITIONS}
    for condition, config, changes in _configs(model_type):
        if built_sites(config):
            outcome = compare(config)
            wrong = [f"{fault}, with {changes}" for fault in outcome.wrong]
            outcomes[condition].append(outcome._replace(wrong=wrong))
    return outcomes


def _configs(model_type: str) -> Iterator[tuple[str, Config, dict[str, Any]]]:
    tiny = tiny_config(model_type)
    yield "tiny", tiny, {}
    with suppress(Exception):  # composite types have no default
        yield "full size", json.loads(CONFIG_MAPPING[model_type]().to_json_string()) | {"model_type": model_type}, {}
    chance = random.Random(model_type)
    keys = [path for path, _ in leaves(tiny) if _SIZE_KEY.search(path) and not _COSTLY_KEY.search(path)]
    for _ in range(ROUNDS):
        some = chance.sample(keys, min(len(keys), max(3, len(keys) // 4)))
        changes = {path: _another(lookup(tiny, path), chance) for path in some}
        yield "keys changed", resized(tiny, changes), changes
        yield "keys deleted", resized(tiny, dict.fromkeys(some, DELETED)), dict.fromkeys(some, "deleted")


def _another(value: Any, chance: random.Random) -> Any:
    if isinstance(value, bool):
        return not value
    if not is_number(value):
        return chance.sample(value, len(value)) if isinstance(value, list) else value
    return value * chance.choice((2, 3, 5)) if value >= 16 else value + chance.choice((1, 2, 3))


def compare(config: Config) -> Outcome:
    sites, declared = built_sites(config) or {}, declared_ffns(architecture_of(config))
    by_site: dict[str, list[Declared]] = {at: [] for at in sites}
    for entry in declared:
        if entry.site and not entry.mtp:
            by_site.setdefault(entry.site.at, []).append(entry)
    faults = [fault for at, entries in by_site.items() for fault in _faults(at, entries, sites.get(at))]
    return Outcome([text for text, is_trusted in faults if is_trusted], not faults)


def _faults(at: str, entries: list[Declared], built: Built | None) -> Iterator[tuple[str, bool]]:
    """Each gap or error, and whether the answer claimed to be sure."""
    stored = built.layers if built else {}
    layers, true_layers = sorted(layer for entry in entries for layer in entry.layers), sorted(stored)
    if layers != true_layers or not layers:
        is_trusted = any(e.origins.layers.certain or (e.basis == "catalog" and (layers or not built)) for e in entries)
        yield f"{at}: layers {layers}, built {true_layers}", is_trusted
    for entry in entries:
        for ffn in (ffn for layer, ffn in stored.items() if layer in entry.layers or not layers):
            for field in (*_FIELDS, "form", "role", "tower", "fused"):
                said, true, origin = getattr(entry, field), getattr(ffn, field), getattr(entry.origins, field, None)
                if said != true:
                    is_claimed = origin is None or bool(origin.text)
                    is_trusted = (origin and origin.certain) or (is_claimed and entry.basis == "catalog")
                    yield f"{at}: {field} {said}, built {true}", bool(is_trusted)


def main() -> None:
    arguments = options(__doc__).parse_args()
    tried: Counter[str] = Counter()
    complete: Counter[str] = Counter()
    wrong: Counter[str] = Counter()
    for model_type, outcomes in sweep(score, arguments.types, arguments.jobs):
        for condition, each in outcomes.items():
            tried[condition] += len(each)
            complete[condition] += sum(outcome.is_complete for outcome in each)
            faults = [outcome.wrong[0] for outcome in each if outcome.wrong]
            wrong[condition] += len(faults)
            if faults:
                print(f"{model_type} ({condition}): {faults[0]}", flush=True)
    for condition in filter(tried.get, CONDITIONS):
        share = complete[condition] / tried[condition]
        print(
            f"{condition}: {complete[condition]} of {tried[condition]} complete ({share:.1%}), {wrong[condition]} wrong"
        )


if __name__ == "__main__":
    main()
