"""Regenerate the catalog from the installed transformers. Rows of types that are not measured stay as they are."""

import json
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from ffn_inspect.detect import catalog
from tools.census.sweep import options, sweep

# Each is a module here with a `FILE` and a `measure(model_type)` that returns a list. Later ones read earlier files.
STEPS = ("ffns", "routers", "parameters", "sizes", "loading", "surroundings", "norms")


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--step", choices=STEPS, action="append", help="only this file (default: all)")
    arguments = parser.parse_args()
    for name in arguments.step or STEPS:
        step = import_module(f"tools.census.{name}")
        path = Path(catalog.__file__).with_name(step.FILE)
        rows = json.loads(path.read_text())["types"] if path.exists() else {}
        rows |= dict(sweep(step.measure, arguments.types, arguments.jobs))
        path.write_text(_one_item_a_line({model_type: row for model_type, row in sorted(rows.items()) if row}))
        print(f"{path.name}: {sum(map(bool, rows.values()))} model types")


def _one_item_a_line(rows: dict[str, list[Any]]) -> str:
    def lines(row: list[Any]) -> str:
        return ",\n".join(f"  {msgspec.json.encode(item).decode()}" for item in row)

    types = ",\n".join(f'"{model_type}": [\n{lines(row)}]' for model_type, row in rows.items())
    return f'{{"source": "measured in transformers {version("transformers")}", "types": {{\n{types}\n}}}}\n'


if __name__ == "__main__":
    main()
