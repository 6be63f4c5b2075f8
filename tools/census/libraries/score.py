"""Score `show`, `check` and `verify` on diffusers and timm.

Each model is built without weights and saved as a sparse file, with random values for the FFNs that are verified.
The catalog was built on these very models. With --variants or --configs it was not.
"""

import argparse
import inspect
import json
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from ffn_inspect.checks import check_model
from ffn_inspect.compute.model_code.library_models import hollow_model
from ffn_inspect.detect import inspect_model
from ffn_inspect.detect.catalog.libraries import Library
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.library_model import library_model
from ffn_inspect.detect.names import pattern_of
from ffn_inspect.params import count
from ffn_inspect.verify import verify_model
from fixtures.libraries import config_of, fill, save_sparse
from tools.census.libraries.models import families, quiet
from tools.census.libraries.observe import observe
from tools.census.libraries.rows import base_arguments, catalog_pattern, is_embedding, not_observed

_MOST_VERIFIED = 30_000_000  # values in an FFN's matrices
_VALUES = ("geglu", "gelu", "gelu-approximate", "swiglu", "silu", "relu", "mish", "hard_swish")
_NARROW = {"num_attention_heads": 4, "num_heads": 4, "n_heads": 4, "num_key_value_heads": 2, "n_kv_heads": 2}
_SIZES = {"mlp_ratio": 2.5, "ffn_dim": 1000, "intermediate_size": 1000, "num_layers": 5, "depth": 3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=("diffusers", "timm"))
    parser.add_argument("families", nargs="*", help="diffusers' classes or timm's modules (default: all)")
    parser.add_argument("--variants", type=int, metavar="SEED", help="change sizes and several arguments at random")
    parser.add_argument("--configs", type=Path, metavar="DIR", help="score the config files in this folder")
    parser.add_argument("--verify", action="store_true", help="also verify each model whose FFNs are small enough")
    arguments = parser.parse_args()
    quiet()
    totals: Counter[str] = Counter()
    for title, configs in _subjects(arguments):
        outcomes = set()
        for config in configs:
            found = dict(score(config, arguments.verify))
            outcomes.update(found)
            for outcome, detail in found.items():
                if detail:
                    print(f"{title}: {outcome}: {detail}"[:300], flush=True)
        worst = next(name for name in ("wrong", "absent", "open", "right", "no FFN", "not built") if name in outcomes)
        totals.update([worst, *(name for name in outcomes if name.startswith(("check", "verify", "params")))])
    print(dict(sorted(totals.items())))


def _subjects(arguments: argparse.Namespace) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """One model for each distinct row of a family."""
    library = arguments.library
    names_by_family = families(library)
    if arguments.configs:
        for file in sorted(arguments.configs.glob("*.json")):
            yield file.stem, [json.loads(file.read_text())]
        return
    for family, names in names_by_family.items():
        if arguments.families and family not in arguments.families:
            continue
        if arguments.variants is not None:
            chance = random.Random(f"{arguments.variants} {family}")
            yield family, [_variant(library, chance.choice(names), chance)]
            continue
        configs = [config_of(library, name, base_arguments(library, name)) for name in names]
        yield family, list({repr(library_model(config).sites): config for config in configs[::-1]}.values())


def _variant(library: Library, name: str, chance: random.Random) -> dict[str, Any]:
    """Of the changes that are drawn, those are kept with which the model can still be built."""
    kept = dict(base_arguments(library, name))
    model = _built(library, name, kept)
    changes = []
    for key, parameter in inspect.signature(type(model).__init__).parameters.items() if model else ():
        if key in _NARROW or key in _SIZES:
            changes.append({key: (_NARROW | _SIZES)[key]})
        elif isinstance(parameter.default, bool) and chance.random() < 0.3:
            changes.append({key: not parameter.default})
        elif "act" in key.split("_") or "activation" in key:
            changes += [{key: chance.choice(_VALUES)}] if chance.random() < 0.7 else []
    for change in changes:
        if _built(library, name, kept | change):
            kept |= change
    return config_of(library, name, kept)


def _built(library: Library, name: str, arguments: dict[str, Any]) -> nn.Module | None:
    try:
        return hollow_model(library, name, arguments)
    except Exception:  # a constructor can refuse in any way
        return None


def score(config: dict[str, Any], verify: bool) -> Iterator[tuple[str, str]]:
    """Outcomes, each with its details if it is worth a look."""
    described = library_model(config)
    model = described and _built(described.library, described.name, described.arguments)
    if model is None:
        yield "not built", config.get("_class_name") or config["architecture"]
        return
    with TemporaryDirectory() as folder:
        save_sparse(model, config, Path(folder))
        inspection = inspect_model(folder)
        yield from ((outcome, detail and f"{described.name} {detail}") for outcome, detail in _forms(model, inspection))
        for finding in check_model(folder).findings:
            if finding.severity != "note":
                yield f"check {finding.severity}", finding.message
        total, expected = count(inspection).total, sum(parameter.numel() for parameter in model.parameters())
        if total != expected:
            yield "params differ", f"{described.name} {total} for {expected}"
        ffns = [ffn.blocks[0] for ffn in inspection.ffns if ffn.blocks]
        if verify and ffns and max(ffn.down.weight.elements + ffn.up.weight.elements for ffn in ffns) < _MOST_VERIFIED:
            fill(Path(folder), [weight.name for ffn in ffns for weight in ffn.weights])
            result = verify_model(folder, device="cpu")
            reasons = [
                f"{block.name} {block.reason or block.mistake}" for block in result.blocks if block.status != "verified"
            ]
            yield f"verify {result.status}", "" if result.status == "verified" else f"{described.name} {reasons[:1]}"


def _forms(model: nn.Module, inspection: Inspection) -> Iterator[tuple[str, str]]:
    """`open` is an FFN that is listed as unknown or unrecognised, and `absent` one that is not listed at all."""
    sites, observed = observe(model), {}
    for site in sites:
        if not is_embedding(site.at):
            name = f"{site.at}.{site.down}.weight"
            observed[catalog_pattern(name) if ".experts." in name else name] = site
    stored = {
        catalog_pattern(n) if ".experts." in n else n: ffn
        for ffn in inspection.layer_ffns
        for n in [ffn.down.weight.name]
    }
    listed = {weight.name for weight in inspection.unrecognised}
    for name, site in observed.items():
        ffn = stored.get(name)
        if ffn is None:
            yield "open" if name in listed else "absent", name
        elif not ffn.form.is_known:
            yield "open", name
        else:
            steps = [(extra.values["step"], extra.values.get("eps")) for extra in ffn.extras if "step" in extra.values]
            ours = ffn.form, ffn.fused, ffn.up.weight.name.endswith(f".{site.up}.weight"), steps
            is_right = ours == (site.form, site.fused, True, [(step.type, step.eps) for step in site.steps])
            yield ("right", "") if is_right else ("wrong", f"{name} is {site}, not {ours} ({ffn.basis})")
    for name, ffn in stored.items():
        # The census runs only blocks that widen, so only --verify can judge one of their kind that does not.
        is_judged = ffn.intermediate_size > ffn.hidden_size or ffn.basis != "catalog"
        if name not in observed and is_judged:
            yield "wrong" if ffn.form.is_known else "open", f"{name} did not run as an FFN ({ffn.basis})"
    seen = {pattern_of(name) for name in (*listed, *(w.name for ffn in inspection.layer_ffns for w in ffn.weights))}
    for pattern in not_observed(model, sites):
        yield "open" if seen & {pattern, f"{pattern}.weight"} else "absent", pattern
    if not observed:
        yield "no FFN", ""


if __name__ == "__main__":
    main()
