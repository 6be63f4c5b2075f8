"""What names cannot tell about a model type's weights. `parameters.json` is measured by `python -m tools.census`."""

from functools import cache

from ffn_inspect.detect.catalog import Row, measured_rows


class Buffers(Row, frozen=True, tag="buffers"):
    """Stored, but no parameters. Here and below, a name is the end of a pattern, as prefixes vary with the head."""

    names: tuple[str, ...]


class Parameters(Row, frozen=True, tag="parameters"):
    """Parameters that the general rules would take for buffers."""

    names: tuple[str, ...]


class Tied(Row, frozen=True, tag="tied"):
    """One weight under several names."""

    names: tuple[str, ...]
    keys: tuple[str, ...] = ()  # tied if one of these is true
    default: bool = True  # if the config has none of them


class Unused(Row, frozen=True, tag="unused"):
    """What a checkpoint may hold for other heads, and this class does not load."""

    architecture: str
    expressions: tuple[str, ...]


class Unstored(Row, frozen=True, tag="unstored"):
    """A parameter that is computed on loading."""

    name: str
    shape: tuple[str, ...]  # a config key for each axis


Fact = Buffers | Parameters | Tied | Unused | Unstored


@cache
def facts_for(model_type: str | None) -> tuple[Fact, ...]:
    return measured_rows("parameters.json", model_type, tuple[Fact, ...])
