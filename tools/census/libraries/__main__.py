"""Regenerate the catalogs of diffusers and timm from the installed releases. Other models' rows stay as they are."""

import argparse
import json
import sys
from importlib.metadata import version
from pathlib import Path

import msgspec

from ffn_inspect.detect import catalog
from ffn_inspect.detect.catalog.libraries import Library, LibraryRow
from tools.census.libraries.models import families, quiet
from tools.census.libraries.rows import Trials, usual_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=("diffusers", "timm"))
    parser.add_argument("families", nargs="*", help="diffusers' classes or timm's modules (default: all)")
    arguments = parser.parse_args()
    quiet()
    path = Path(catalog.__file__).with_name(f"{arguments.library}.json")
    rows = json.loads(path.read_text())["types"] if path.exists() else {}
    for family, names in families(arguments.library).items():
        if family in arguments.families or not arguments.families:
            rows |= measure_family(arguments.library, names)
            lines = ",\n".join(f'"{name}": {msgspec.json.encode(row).decode()}' for name, row in sorted(rows.items()))
            source = f"measured in {arguments.library} {version(arguments.library)}"
            path.write_text(f'{{"source": "{source}", "types": {{\n{lines}\n}}}}\n')
    print(f"{path.name}: {len(rows)} models")


def measure_family(library: Library, names: list[str]) -> dict[str, LibraryRow | str]:
    """Every model is built. Arguments are tried on the first of those that have the same sites."""
    rows: dict[str, LibraryRow | str] = {}
    firsts: dict[str, str] = {}
    for name in names:
        try:
            row = usual_row(library, name)
            first = firsts.setdefault(repr(row), name)
            if first != name:
                rows[name] = first
            else:
                rows[name] = Trials(library, name, row).measured_row() if row.sites else row
        except Exception as error:  # one model's fault must not end the census
            print(f"skipped {name}: {type(error).__name__}: {error}"[:200], file=sys.stderr, flush=True)
    return rows


if __name__ == "__main__":
    main()
