"""Score the reader of source code: hide each type from the catalog, and hand it transformers' files as its own."""

import inspect
import json
import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.detect import detect
from ffn_inspect.detect.names import matrix_name
from tools.census.sweep import options, sweep

_OBSERVED = "observed.json"


class Outcome(NamedTuple):
    wrong: list[str]  # answers with the basis `code` that differ from what was observed
    unread: list[str]  # FFNs that were observed, and did not get that basis


def save_as_own_code(model_type: str, folder: Path) -> None:
    """A tiny model under the names that it has in memory, its source files, and what it was observed to compute."""
    from fixtures.tiny import tiny_config
    from tools.census.ffns import without_sparsity
    from tools.census.score import observed_on_disk
    from tools.census.trials import Trials

    trials = Trials(without_sparsity(tiny_config(model_type)))
    model: Any = trials.model
    model.save_pretrained(folder, save_original_format=False)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {}
    for role, kind in (("AutoModel", type(model)), ("AutoConfig", type(model.config))):
        file = Path(inspect.getfile(kind))
        config["auto_map"][role] = f"{file.stem}.{kind.__name__}"
        for source in (*file.parent.glob("modeling_*.py"), *file.parent.glob("configuration_*.py")):
            # Relative imports that leave the folder are written out, as they are in a repository on the Hub.
            text = source.read_text().replace("from ... ", "from transformers ")
            text = text.replace("from ...", "from transformers.").replace("from ..", "from transformers.models.")
            (folder / source.name).write_text(text.replace("transformers.models. ", "transformers.models "))
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "unheard_of"}))
    stored = {weight.name for weight in open_checkpoint(folder / "model.safetensors").weights}
    (folder / _OBSERVED).write_text(json.dumps(list(observed_on_disk(trials, True, stored))))


def compare(folder: Path) -> Outcome | None:
    """`None` if no FFN with a form was observed."""
    truth: dict[Any, Any] = {tuple(key): tuple(seen) for key, seen in json.loads((folder / _OBSERVED).read_text())}
    if not any(seen[0] for seen in truth.values()):
        return None
    inspection = detect(open_checkpoint(folder))
    wrong, unread = [], []
    for ffn in (ffn for ffn in inspection.layer_ffns if ffn.is_stored):
        down = matrix_name(ffn.down.weight.name)
        found = ffn.form.spec, ffn.gate and matrix_name(ffn.gate.weight.name), ffn.fused, ffn.hidden_size
        expected = truth.pop((down, ffn.intermediate_size), None)
        if expected is None:
            continue
        if ffn.basis != "code":
            unread.append(f"{down}: {'; '.join((*ffn.doubts, *inspection.notes))}")
        elif found != expected:
            wrong.append(f"{down}: read {found}, observed {expected}")
    return Outcome(wrong, unread + [f"{down}: not found" for down, _ in truth])


def score(keep: Path | None, model_type: str) -> Outcome | None:
    with TemporaryDirectory() as scratch:
        folder = (keep or Path(scratch)) / model_type
        if not (folder / _OBSERVED).exists():
            shutil.rmtree(folder, ignore_errors=True)
            save_as_own_code(model_type, folder)
        return compare(folder)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the models, for the next run")
    arguments = parser.parse_args()
    counts: Counter[str] = Counter()
    for model_type, outcome in sweep(partial(score, arguments.keep), arguments.types, arguments.jobs):
        if outcome is None:
            continue
        verdict = "right"
        if outcome.wrong or outcome.unread:
            verdict = "wrong" if outcome.wrong else "unread"
            print(f"{model_type} ({verdict}): {(outcome.wrong or outcome.unread)[0]}", flush=True)
        counts[verdict] += 1
    print(
        f"{counts['right']} of {counts.total()} types ({counts['right'] / counts.total():.1%}) are right in every FFN"
        f" with the basis code; {counts['unread']} are not fully read; {counts['wrong']} are wrong"
    )


if __name__ == "__main__":
    main()
