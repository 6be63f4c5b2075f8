"""Find the weights that lie under a module's path, and those that go together."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.names import bias_name


class Neighbours:
    def __init__(self, weights: Sequence[Weight]) -> None:
        # Experts of many widths are as many weights of one name, which would make each search as long.
        by_name = {weight.name: weight for weight in weights}
        self._names = sorted(by_name)
        self._weights = [by_name[name] for name in self._names]

    def under(self, path: str) -> list[Weight]:
        """One weight of each name."""
        # "/" is the character after "."
        return self._weights[bisect_left(self._names, f"{path}.") : bisect_left(self._names, f"{path}/")]


def transformed_by_bias(weights: Iterable[Weight]) -> dict[str, Weight]:
    """The matrices that have run-time transforms, by the name of the bias that shares them."""
    return {bias_name(weight.name): weight for weight in weights if weight.transforms or weight.unexplained}
