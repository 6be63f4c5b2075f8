"""Work for which no other tool is a peer, beside release 0.1.0."""

from collections.abc import Iterator

from benchmarks.bench import LARGER_MODEL, MIXTURE, Bench, downloaded, ours

COLUMNS = ("Work", "ffn-inspect", "Against", "Its time", "Ratio", "Goal")
RELEASE = "0.1.0"


def quantized(bench: Bench) -> Iterator[str]:
    for name, kind in (("dense-4-bit", "its 4-bit copy"), ("dense-fp8", "its FP8 copy")):
        words = ("diff", bench.input("dense"), bench.input(name))
        yield bench.row(f"`diff`, 2.2 GB and {kind}", ours(*words), RELEASE, bench.released(*words), "0.5", runs=3)


def quantizers(bench: Bench) -> Iterator[str]:
    pairs = {
        "SmolLM2-360M and its AWQ": (LARGER_MODEL, "awq"),
        "SmolLM2-360M and its SpinQuant": (LARGER_MODEL, "spinquant"),
        "granite and its 4-bit rounding": (MIXTURE, "rounding"),
    }
    for title, (model, recipe) in pairs.items():
        words = ("diff", downloaded(model), bench.quantized(model, recipe))
        # The release takes moved scales and rotations for changes, and does no more about them.
        release = bench.released(*words, exits_with=0 if recipe == "rounding" else 1)
        yield bench.row(f"`diff`, {title}", ours(*words), RELEASE, release, "0.5", runs=2)


def whole(bench: Bench) -> Iterator[str]:
    words = ("verify", downloaded(MIXTURE), "--all-layers", "--all-experts", "--device", "cpu")
    work = "`verify --all-layers --all-experts`, granite"
    yield bench.row(work, ours(*words), RELEASE, bench.released(*words), "0.5", runs=2)


def code(bench: Bench) -> Iterator[str]:
    model = bench.input("own-code")
    yield bench.row("`show`, a model with its own code", ours(model), RELEASE, bench.released(model), "0.1 s more")


CASES = (quantized, quantizers, whole, code)
