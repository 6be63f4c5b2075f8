"""Read one size from a config, and keep track of where it came from."""

import math

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.catalog.sizes import Sizes
from ffn_inspect.detect.config import Config, Scope, dotted, is_null, is_number, lookup, quoted
from ffn_inspect.detect.evidence import Fault, Origin

LARGEST_SIZE = 2**31


def unknown(doubt: str, keys: tuple[str, ...] = (), fault: Fault | None = None) -> tuple[None, Origin]:
    return None, Origin(keys=keys, doubt=doubt, fault=fault)


def joined(origins: list[Origin], word: str) -> Origin:
    return Origin(
        word.join(origin.text for origin in origins),
        tuple(dict.fromkeys(key for origin in origins for key in origin.keys)),
        all(origin.certain for origin in origins),
        any(origin.default for origin in origins),
        next((origin.doubt for origin in origins if origin.doubt), None),
    )


class Reader(Struct, frozen=True):
    """The part of a config that a row of sizes applies to."""

    config: Config
    scope: Scope
    row: Sizes
    _said: dict[str, Origin] = {}  # every layer asks, and a value may be long

    def path(self, key: str) -> str:
        return dotted(self.scope, key)

    def get(self, key: str) -> object:
        return lookup(self.config, self.path(key))

    def said(self, key: str) -> Origin:
        if key not in self._said:
            self._said[key] = Origin(quoted(self.config, self.path(key)), (self.path(key),), certain=True)
        return self._said[key]

    def size(self, product: str, layer: int | None = None) -> tuple[int | None, Origin]:
        """The value of a product such as `4 * n_embd`. It may be 0. Lists hold a value for each `layer`."""
        if not product:
            return unknown("no config key is known to give it")
        value, origin = self._product(product, layer)
        if value is None:
            return None, origin
        if value >= LARGEST_SIZE or (value != int(value) and " * " not in product and not origin.default):
            return unknown(f"{origin.text} is not a usable size", origin.keys, "unusable")
        if value != int(value):
            origin = origin.doubted(f"{origin.text} is not a whole number, and is taken to be rounded down")
        return int(value), origin

    def _product(self, product: str, layer: int | None) -> tuple[float | None, Origin]:
        factors = [self._factor(term, layer) for term in product.split(" * ")]
        for value, origin in factors:
            if value is None:
                return None, origin
        return math.prod(value or 0 for value, _ in factors), joined([origin for _, origin in factors], " × ")

    def _factor(self, term: str, layer: int | None) -> tuple[float | None, Origin]:
        if term[0].isdecimal():
            return int(term) if term.isdecimal() else float(term), Origin(term, certain=True)
        given = [key for key in (term, *self.row.aliases.get(term, ())) if self.get(key) is not None]
        if not given:
            return self._default(term, layer)
        value, origin = self.get(given[0]), self.said(given[0])
        if rivals := [key for key in given[1:] if self.get(key) != value]:
            both = joined([origin, self.said(rivals[0])], " and ")
            return unknown(f"{both.text} name the same size, but disagree", both.keys, "conflicting")
        if isinstance(value, list) and layer is not None and layer < len(value):
            value, origin = value[layer], replace(origin, text=f"{self.path(given[0])} has it by layer")
        if not isinstance(value, int | float) or not is_number(value) or value < 0:
            return unknown(f"{self.said(given[0]).text} is not a usable size", origin.keys, "unusable")
        return value, origin

    def _default(self, key: str, layer: int | None) -> tuple[float | None, Origin]:
        path, default = self.path(key), self.row.defaults.get(key)
        if default is None:
            return unknown(f"{path} is not declared", (path,))
        value, origin = self._product(default, layer)
        if value is None:
            return None, origin
        if self.is_null(key) and not origin.keys:  # only a default that is derived from other keys replaces null
            return unknown(f"{path} is null", (path,))
        text = f"{origin.text} (the default; {path} is not declared)"
        return value, replace(origin, text=text, keys=(path, *origin.keys), default=True)

    def is_null(self, key: str) -> bool:
        return is_null(self.config, self.path(key))
