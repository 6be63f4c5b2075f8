"""What the name of a tensor says: its place in a stack, its tower, and its part in an FFN."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

from msgspec import Struct

NUMBER = "#"  # stands for any layer number in a pattern: `model.layers.#.mlp`


class Names(Struct, frozen=True):
    """What a block calls its matrices. Without a `gate`, `up` may hold both gate and up."""

    gate: str | None
    up: str
    down: str

    def under(self, path: str) -> list[str]:
        return [f"{path}.{name}" for name in (self.gate, self.up, self.down) if name]


# Only names whose meaning does not vary between families: `w1`, `w2`, `w3` have to fit by shape as well.
CONVENTIONS = (
    Names("gate_proj", "up_proj", "down_proj"),
    Names("linear_gate", "up_proj", "down_proj"),
    Names("gate", "up", "down"),
    Names("w1", "w3", "w2"),
    Names("wi_0", "wi_1", "wo"),
    Names("ffn_gate", "ffn_up", "ffn_down"),
    Names("weight_gate.*", "weight_up.*", "weight_down.*"),
    Names("ff_proj", "up_proj", "ff_out"),
    Names(None, "ff_proj", "ff_out"),
    Names(None, "gate_up_proj", "down_proj"),
    Names(None, "up_proj", "down_proj"),
    Names(None, "input_linear", "output_linear"),
    Names(None, "fc1", "fc2"),
    Names(None, "linear1", "linear2"),
    Names(None, "lin1", "lin2"),
    Names(None, "intermediate.dense", "output.dense"),
    Names(None, "ffn", "ffn_output"),
    Names(None, "pwconv1", "pwconv2"),
    Names(None, "net.0.proj", "net.2"),
)

# llm-compressor gives each expert a module, and mlx-lm stacks each projection by itself.
SPLIT_EXPERT = re.compile(r"(?P<mixture>.+)\.(experts\.(\d+|\*)|switch_mlp)\.(?P<role>gate|up|down)_proj\.weight")

_NUMBERED = re.compile(r"(?<![^.])\d{1,9}(?![^.])")
_WRAPPED = ".linear.weight"
_WEIGHT_ENDINGS = (".parametrizations.weight.original", _WRAPPED, ".base_layer.weight", ".weight")
_FFN_WORD = re.compile(r"mlp|ffn|ffw|feed_?forward|densereludense|expert|moe|(^|[._])ff\d?($|[._])", re.IGNORECASE)
_OTHER_PART = re.compile(
    r"#.*(attn\.|attention\.|(attn|attention)$|router|\.gate$|norm\.|\.se$|squeeze|token_mixer)|merger|_embed\.#"
)
_UP_TO_A_NETWORK = re.compile(r".*experts\.(expert_)?#(?=\.)")  # which keeps its number, as it is no FFN
_NORM = re.compile(r"norm|(^|[._])(ln|bn|grn)($|[._\d])", re.IGNORECASE)
_LAYER_WORD = re.compile(r"layer|block|stage|^h$|^mtp$|^#$")
_SHARED = re.compile(r"share\w*_(expert|mlp|up|w1)")
_MTP = re.compile(r"(^|[._])(mtp|nextn)($|[._])")
_TOWERS = {
    "vision": re.compile(r"vision|visual|(^|[._])(image|img|video|vit|vpm)($|[._])"),
    "audio": re.compile(r"audio|speech|acoustic|sound|codec|vocoder|(^|[._])apm($|[._])"),
    "text": re.compile(r"language|(^|[._])(text|llm|lm)($|[._])"),
}


def matrix_name(weight_name: str) -> str:
    """The name of a matrix whether it is a module's `weight` or a bare parameter."""
    for ending in _WEIGHT_ENDINGS:
        if weight_name.endswith(ending):
            return weight_name.removesuffix(ending)
    return weight_name


def matrix_names(weight_names: Sequence[str]) -> list[str]:
    """Of projections. `linear` is the layer within a wrapper, unless another of them lies in the same module."""
    modules = {matrix_name(name).rpartition(".")[0] for name in weight_names}
    return [
        name.removesuffix(".weight") if name.endswith(_WRAPPED) and matrix_name(name) in modules else matrix_name(name)
        for name in weight_names
    ]


def module_around(weight_name: str) -> str:
    """`mlp` for `mlp.up_proj.weight`, and for the bare parameter `mlp.w1`."""
    return matrix_name(weight_name).rpartition(".")[0]


def is_bias(name: str) -> bool:
    return name.endswith(("bias", ".bias_gate.*", ".bias_up.*", ".bias_down.*"))


def bias_name(weight_name: str) -> str:
    if weight_name.endswith(".*"):  # a list with a parameter for each expert
        return weight_name.replace(".weight_", ".bias_")
    stem = weight_name.removesuffix("weight").removesuffix("parametrizations.weight.original")
    return f"{stem}bias" if stem != weight_name else f"{stem}_bias"


def pattern_of(name: str) -> str:
    return _NUMBERED.sub(NUMBER, name)


def projection_pattern(weight_name: str) -> str:
    """Equal for one projection in all layers. Within a `Sequential`, its own number is its name."""
    module = module_around(weight_name)
    return pattern_of(module) + weight_name.removeprefix(module)


def outer_paths(path: str) -> Iterator[str]:
    """`a.` and `a.b.` for `a.b.c`."""
    return accumulate(f"{word}." for word in path.split(".")[:-1])


def without_expert(path: str) -> str:
    """`mlp.experts` for the path `mlp.experts.*` of each expert."""
    return re.sub(r"\.?(expert_)?\*$", "", path)


def side_of(stack: str) -> str | None:
    return next((side for side in ("decoder", "encoder") if side in stack), None)


def is_numbered(name: str) -> bool:
    return _NUMBERED.search(name) is not None


@cache
def sounds_like_ffn(pattern: str) -> bool:
    """Whether the part of a pattern that lies within a layer names an FFN."""
    within = _UP_TO_A_NETWORK.sub(NUMBER, pattern).partition(NUMBER)[2]
    return _FFN_WORD.search(within) is not None and not serves_something_else(pattern)


def is_unnumbered_ffn(pattern: str) -> bool:
    """Whether it names an FFN outside any numbered layer, such as a draft model's `midlayer.mlp`."""
    return NUMBER not in pattern and _FFN_WORD.search(pattern) is not None


def serves_something_else(pattern: str) -> bool:
    """Attention, routers, norms and prediction heads can have small MLPs of their own."""
    return _OTHER_PART.search(pattern) is not None


def names_layers(word: str) -> bool:
    return _LAYER_WORD.search(word) is not None


def sounds_like_norm(name: str) -> bool:
    return _NORM.search(name) is not None


def sounds_shared(name: str) -> bool:
    return _SHARED.search(name) is not None


def sounds_like_mtp(name: str) -> bool:
    return _MTP.search(name) is not None


@cache
def tower_named(name: str) -> str | None:
    """The tower that the innermost telling word names, so that `audio_model.text_encoder` is text."""
    for word in reversed(name.split(".")):
        for tower, words in _TOWERS.items():
            if words.search(word):
                return tower
    return None


def layer_position(paths: list[str]) -> int:
    """Which word of these paths, all of one pattern, is the layer number.

    T5's `block.N.layer.1` and Swin's `layers.2.blocks.N` both have two; it is the innermost one that varies.
    """
    words = pattern_of(paths[0]).split(".")
    numbers = [at for at, word in enumerate(words) if word == NUMBER]
    of_layers = [at for at in numbers if at and names_layers(words[at - 1])]
    varying = [at for at in numbers if len({path.split(".")[at] for path in paths}) > 1]
    if varying_layers := [at for at in varying if at in of_layers]:
        return varying_layers[-1]
    # A number that follows another and never varies is the FFN's place in a layer that is a `Sequential`.
    named = [at for at in of_layers if words[at - 1] != NUMBER]
    return (named or varying or of_layers)[0] if of_layers else numbers[0]
