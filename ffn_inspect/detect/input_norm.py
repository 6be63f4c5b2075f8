"""What the norm that feeds an FFN computes, by the catalog and the config."""

from msgspec import Struct

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.catalog.norms import InputNorm, Readers, measured_norms
from ffn_inspect.detect.config import is_number, model_type_of, part_of
from ffn_inspect.detect.layer_ffn import LayerFfn

# mlx-lm's `sanitize` adds the 1 to these types' norms as it converts them.
_WITH_THE_ONE_IN_MLX = ("qwen3_next", "qwen3_5", "step3p5")
_GGUF_EPSILONS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")


class NormKind(Struct, frozen=True):
    """`None` is "not known"."""

    centres: bool | None = None
    adds_one: bool | None = None  # to the weight as it is stored
    eps: float | None = None
    readers: Readers | None = None


def norm_kind(checkpoint: Checkpoint, ffn: LayerFfn) -> NormKind:
    if not ffn.input_norm:
        return NormKind()
    if checkpoint.format == "gguf":
        return _in_gguf(checkpoint, ffn)
    part = part_of(checkpoint.config, ffn.scope) or checkpoint.config
    for model_type in (model_type_of(checkpoint.config), model_type_of(part)):
        if model_type and (row := _row(model_type, ffn)):
            is_mlx = checkpoint.quantization is not None and checkpoint.quantization.method == "mlx"
            eps = part.get(row.eps_key or "", row.eps)
            is_switched = any(key in part and bool(part[key]) == value for key, value in row.unless.items())
            return NormKind(
                centres=row.centres,
                adds_one=row.adds_one and not (is_mlx and model_type.startswith(_WITH_THE_ONE_IN_MLX)),
                eps=eps if is_number(eps) else None,
                readers=None if is_switched else row.readers,
            )
    return NormKind()


def _row(model_type: str, ffn: LayerFfn) -> InputNorm | None:
    """Towers of one model name their norms alike, so a row has to be of this FFN's site or of its stack."""
    module = ffn.input_norm[0].name.rpartition(".")[0]
    rows = [row for row in measured_norms(model_type) if module.endswith(f".{row.name}")]
    if ffn.site:
        rows = [row for row in rows if f".{ffn.site.at}".endswith(f".{row.at}")]
    else:
        rows = [row for row in rows if row.at.startswith(f"{ffn.stack}.")]
    return rows[0] if rows else None


def _in_gguf(checkpoint: Checkpoint, ffn: LayerFfn) -> NormKind:
    """llama.cpp multiplies by the weight as it is, so its converter adds the 1."""
    architecture = checkpoint.config.get("general.architecture")
    epsilons = [checkpoint.config.get(f"{architecture}.{key}") for key in _GGUF_EPSILONS]
    given = {eps for eps in epsilons if is_number(eps)}
    return NormKind(adds_one=False, eps=given.pop() if len(given) == 1 and ffn.tower == "text" else None)
