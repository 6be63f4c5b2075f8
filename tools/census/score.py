"""Score detection against what tiny models are observed to compute."""

from collections import Counter
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint, open_checkpoint
from ffn_inspect.detect import detect
from ffn_inspect.detect.names import matrix_name
from fixtures.tiny import tiny_config
from tools.census.ffns import without_sparsity
from tools.census.on_disk import Disk
from tools.census.settings import activation_keys
from tools.census.sweep import options, sweep
from tools.census.trials import DELETED, Trials, changed, leaves

CONDITIONS = ("as saved", "resaved", "activation changed", "activation deleted", "type renamed")
# The catalog is not measured with these, so they test its rules and not its memory.
_OTHER_ACTIVATIONS = ("relu2", "gelu_fast", "relu", "gelu")


class Outcome(NamedTuple):
    faults: list[str]
    catalog_was_wrong: bool  # a `catalog` answer differs from what was observed
    catalog_unconfirmed: bool  # a `catalog` answer is of a block that was not observed, or that no form fitted


def score(model_type: str) -> dict[str, Outcome]:
    """By condition. Empty if the type has no FFN that can be observed."""
    config = without_sparsity(tiny_config(model_type))
    base = Trials(config)
    if not base.observed:
        return {}
    with TemporaryDirectory() as saved, TemporaryDirectory() as resaved:
        base.model.save_pretrained(saved)
        base.model.save_pretrained(resaved, save_original_format=False)
        checkpoint = open_checkpoint(saved)
        outcomes = {"resaved": _compare(open_checkpoint(resaved), config, base, resaved=True)}
    outcomes["as saved"] = _compare(checkpoint, config, base)
    keys = activation_keys(config)
    for condition, values in (("activation changed", _OTHER_ACTIVATIONS), ("activation deleted", (DELETED,))):
        for changes in (dict.fromkeys(keys, value) for value in values):
            if (forms := base.forms(changes)) and forms.keys() == base.base.keys():
                trials = Trials(changed(config, changes))
                outcomes[condition] = _compare(checkpoint, trials.config, trials)
                break
    renamed = {path: "unheard_of" for path, _ in leaves(config) if path.endswith("model_type")}
    outcomes["type renamed"] = _compare(checkpoint, changed(config, renamed | {"architectures": DELETED}), base)
    return outcomes


def _compare(checkpoint: Checkpoint, config: dict[str, Any], trials: Trials, resaved: bool = False) -> Outcome:
    truth = dict(observed_on_disk(trials, resaved, {weight.name for weight in checkpoint.weights}))
    faults, catalog_was_wrong, catalog_unconfirmed = [], False, False
    for ffn in detect(replace(checkpoint, config=config)).ffns:
        for block in ffn.blocks:
            key = matrix_name(block.down.weight.name), ffn.intermediate_size
            gate = block.gate and matrix_name(block.gate.weight.name)
            found = ffn.form.spec, gate, ffn.fused, ffn.hidden_size
            expected = truth.pop(key, None)
            if found != expected:
                faults.append(f"{key[0]}: said {found} as {ffn.basis}, observed {expected}")
                was_observed = expected is not None and expected[0] is not None
                catalog_was_wrong |= ffn.basis == "catalog" and was_observed
                catalog_unconfirmed |= ffn.basis == "catalog" and not was_observed
    return Outcome(faults + [f"{name}: missed" for name, _ in truth], catalog_was_wrong, catalog_unconfirmed)


def observed_on_disk(trials: Trials, resaved: bool, stored: set[str]) -> Iterator[tuple[Any, Any]]:
    disk = Disk(trials.model, resaved, stored)
    for seen in trials.observed:
        layout = disk.layout(seen)
        down, (hidden_size, width) = f"{layout.path}.{layout.down}", seen.down.shape
        gate = layout.gate and f"{layout.path}.{layout.gate}"
        yield (down, width), (seen.form and seen.form.spec, gate, layout.fused, hidden_size)


def main() -> None:
    arguments = options(__doc__).parse_args()
    tried: Counter[str] = Counter()
    right: Counter[str] = Counter()
    wrong: Counter[str] = Counter()
    unconfirmed: Counter[str] = Counter()
    for model_type, outcomes in sweep(score, arguments.types, arguments.jobs):
        for condition, outcome in outcomes.items():
            tried[condition] += 1
            right[condition] += not outcome.faults
            wrong[condition] += outcome.catalog_was_wrong
            unconfirmed[condition] += outcome.catalog_unconfirmed
            if outcome.faults:
                print(f"{model_type} ({condition}): {outcome.faults[0]}", flush=True)
    for condition in filter(tried.get, CONDITIONS):
        print(
            f"{condition}: {right[condition]} of {tried[condition]} ({right[condition] / tried[condition]:.1%});"
            f" labelled catalog: {wrong[condition]} wrong, {unconfirmed[condition]} unconfirmed"
        )


if __name__ == "__main__":
    main()
