"""Build inputs, time ffn-inspect and its peers on them in one run, and print Markdown tables."""

import argparse
from pathlib import Path

from benchmarks import beside_peers, beside_release, growth
from benchmarks.bench import Bench, NotGivenError, cells

TABLES = (beside_peers, beside_release, growth)


def main() -> None:
    names = [case.__name__ for table in TABLES for case in table.CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--inputs", type=Path, default=Path("build/benchmark"), help="where to keep 15 GB of inputs")
    parser.add_argument("--peers", help="the folder of the programs in peers.txt (default: PATH)")
    parser.add_argument("--release", type=Path, help="a checkout of release 0.1.0")
    parser.add_argument("--quantizers", type=Path, help="the Python of an environment with llm-compressor")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(names):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    arguments.inputs.mkdir(parents=True, exist_ok=True)
    bench = Bench(
        folder=arguments.inputs,
        runs=arguments.runs,
        peers=arguments.peers,
        release=arguments.release,
        quantizers=arguments.quantizers,
    )
    for table in TABLES:
        wanted = [case for case in table.CASES if case.__name__ in (arguments.cases or names)]
        if wanted:
            print(f"\n{cells(*table.COLUMNS)}\n{'|---' * len(table.COLUMNS)}|")
        for case in wanted:
            try:
                for row in case(bench):
                    print(row, flush=True)
            except NotGivenError as option:
                print(cells(f"the rest of `{case.__name__}` needs `{option}`"))


if __name__ == "__main__":
    main()
