"""Score parameter totals against `num_parameters()` of tiny models."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from tools.census.sweep import options, sweep

SUM_OF_HEADERS = "adding up headers"


def score(model_type: str) -> dict[str, tuple[int | None, int]]:
    """Our total and transformers', by condition."""
    from ffn_inspect.checkpoint import open_checkpoint
    from ffn_inspect.detect import detect
    from ffn_inspect.params import count, count_params
    from fixtures.checkpoints import dtype_name, write_checkpoint
    from fixtures.tiny import save
    from tools.census.parameters import on_disk
    from tools.census.trials import changed, leaves

    with TemporaryDirectory() as folder:
        model = save(model_type, Path(folder, "saved"))
        checkpoint = open_checkpoint(Path(folder, "saved"))
        config, report = checkpoint.config, count(detect(checkpoint))
        tensors = {name: (dtype_name(t), t.shape) for name, t in on_disk(model, model.state_dict()).items()}
        renamed = changed(config, {path: "unheard_of" for path, _ in leaves(config) if path.endswith("model_type")})
        totals = {
            "as saved": report.total,
            "tied copies stored": count_params(write_checkpoint(Path(folder, "copies"), config, tensors)).total,
            "type renamed": count(detect(replace(checkpoint, config=renamed))).total,
            SUM_OF_HEADERS: report.stored and report.stored.count,
        }
    return {condition: (total, model.num_parameters()) for condition, total in totals.items()}


def main() -> None:
    arguments = options(__doc__).parse_args()
    tried: Counter[str] = Counter()
    right: Counter[str] = Counter()
    for model_type, outcomes in sweep(score, arguments.types, arguments.jobs):
        for condition, (ours, theirs) in outcomes.items():
            tried[condition] += 1
            right[condition] += ours == theirs
            if ours != theirs and condition != SUM_OF_HEADERS:
                print(f"{model_type} ({condition}): counted {ours}, transformers has {theirs}", flush=True)
    for condition, types in tried.items():
        print(f"{condition}: {right[condition]} of {types} ({right[condition] / types:.1%})")


if __name__ == "__main__":
    main()
