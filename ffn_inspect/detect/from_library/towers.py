"""Answer from the catalog for a tower that a repository's code has timm make."""

from collections.abc import Sequence

from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.evidence import Evidence
from ffn_inspect.detect.from_code.found import Tower
from ffn_inspect.detect.from_library import LibraryFfns, library_ffns
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.library_model import LibraryModel, timm_model
from ffn_inspect.detect.names import pattern_of
from ffn_inspect.detect.neighbours import Neighbours


def with_timm_towers(
    found: LibraryFfns, towers: Sequence[Tower], checkpoint: Checkpoint, neighbours: Neighbours
) -> LibraryFfns:
    """Tensors that do not fit the catalog are left to the general rules, as the code may have changed the tower."""
    for tower in (tower for tower in towers if tower.library == "timm"):
        weights = tuple(weight for weight in found.rest if weight.name.startswith(f"{tower.path}."))
        own = library_ffns(replace(checkpoint, weights=weights), _timm_model(tower), neighbours)
        settled = {weight.name for weight in own.look_alikes} | {w.name for ffn in own.ffns for w in ffn.weights}
        found = replace(
            found,
            ffns=[*found.ffns, *(_with_release_doubted(ffn, tower) for ffn in own.ffns)],
            rest=[weight for weight in found.rest if weight.name not in settled],
            look_alikes=[*found.look_alikes, *own.look_alikes],
        )
    return found


def _timm_model(tower: Tower) -> LibraryModel:
    model = timm_model(tower.name, tower.arguments)
    prefix = pattern_of(f"{tower.path}.")
    built = Evidence("code", f"{tower.built_at} has timm build {model.title}")
    return replace(
        model,
        sites=tuple(replace(site, at=prefix + site.at) for site in model.sites),
        evidence=(built, *(evidence for evidence in model.evidence if evidence.kind == "catalog")),
        doubts=(*tower.doubts, *model.doubts),
        activation_key=None,
        is_activation_open=model.is_activation_open or not {"mlp_layer", "block_fn"}.isdisjoint(tower.arguments),
    )


def _with_release_doubted(ffn: LayerFfn, tower: Tower) -> LayerFfn:
    if not ffn.path.endswith("attn_pool.mlp") or ffn.form.activation in (None, "gelu"):
        return ffn
    doubt = f"older releases of timm keep gelu in the attention pool, whatever {tower.built_at} asks for"
    return replace(ffn, basis="inferred", doubts=(*ffn.doubts, doubt))
