"""The reference for a GGUF file. llama.cpp is not run: its twin in transformers is, sized by the file.

The twin keeps its own default activation and its own router, so it can disagree with the catalog of llama.cpp.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.compute.model_code.classes import on_meta
from ffn_inspect.detect.catalog import Site, entries_for
from ffn_inspect.detect.from_gguf.keys import Keys, keys_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.names import NUMBER
from ffn_inspect.detect.roles import role_of
from ffn_inspect.verify.loaded_case import LoadedCase, Operands
from ffn_inspect.verify.references import MixtureReference, Runnable
from ffn_inspect.verify.references.containment import contained
from ffn_inspect.verify.references.model_references import ModelReference
from ffn_inspect.verify.references.whole_model import Placed, WholeModel
from ffn_inspect.verify.results import UnconfirmedError, Verdict

_USE_AN_ENGINE = "--export and --against compare an engine with the recomputed FFN"
# How the names of a mixture's weights end in transformers.
_ENDINGS = {
    "router": (".gate.weight", ".router.weight", ".router.proj.weight"),
    "router_scale": (".router.scale",),
    "expert_scale": (".router.per_expert_scale",),
    "router_bias": (".router.bias",),
    "selection_bias": (".e_score_correction_bias", ".expert_bias"),
    "shared_gate": (".shared_expert_gate.weight",),
}


class TwinReference(ModelReference):
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__(f"transformers {transformers.__version__}", WholeModel(iter(()), device))
        self._keys = keys_of(checkpoint.config)
        self._twins: list[_Twin] = []

    @property
    def was_loaded(self) -> bool:
        return any(twin.was_loaded for twin in self._twins)

    def ffn(self, operands: Operands) -> Runnable:
        if operands.ffn.role != "shared_experts":  # those go in their mixture's twin
            self._build(operands.ffn)
        return super().ffn(operands)

    def mixture(self, loaded: LoadedCase) -> MixtureReference:
        self._build(loaded.case.ffn)
        return super().mixture(loaded)

    def tempered(self, verdict: Verdict, refutes_claim: bool) -> Verdict:
        if verdict.origin == "identified":
            return verdict.unconfirmed(f"what llama.cpp computes here is not known; transformers has {verdict.form}")
        if verdict.status == "mismatch" and not refutes_claim:
            return verdict.unconfirmed(f"transformers computes something else, but is not llama.cpp; {_USE_AN_ENGINE}")
        if verdict.status == "verified" and verdict.origin == "claimed" and not self._is_detected(verdict):
            return verdict.unconfirmed("transformers computes this, but by the catalog llama.cpp does not")
        return verdict

    def notes(self, contradicts_catalog: bool) -> Iterator[str]:
        types = " and ".join(dict.fromkeys(str(twin.model_type) for twin in self._twins if twin.was_loaded))
        graph = self._keys.graph
        yield (
            f"llama.cpp was not run: the reference is transformers' {types}, with this file's sizes and routing keys. "
            f"That llama.cpp computes the same rests on the catalog ({graph.source if graph else 'no row'})"
        )

    def _is_detected(self, verdict: Verdict) -> bool:
        return any(ffn.form == verdict.tested for twin in self._twins for ffn in (twin.ffn, *twin.ffn.shared))

    def _build(self, ffn: LayerFfn) -> None:
        self.model = _Twin(self._keys, ffn, self.model.device)
        self._twins.append(self.model)


class _Twin(WholeModel):
    """A model of one layer, which takes the tensors of one FFN or mixture under their names in the GGUF file."""

    def __init__(self, keys: Keys, ffn: LayerFfn, device: torch.device) -> None:
        self.ffn = ffn
        graph = keys.graph
        self.model_type = graph and ((ffn.mixture and graph.expert_twin) or graph.twin)
        self._architecture = keys.architecture
        super().__init__(self._skeleton(), device)

    def load(self, tensors: Mapping[str, Tensor], of_experts: int = 1, beside: Placed | None = None) -> Placed:
        model = next(self._candidates(), None)
        if model is None:
            raise UnconfirmedError(str(self._failure))
        with contained(f"giving {self.model_type} the tensors of a GGUF file"):
            renamed = self._renamed(model, tensors)
        return super().load(renamed, of_experts, beside)

    def _skeleton(self) -> Iterator[Any]:
        if not self.model_type:
            raise UnconfirmedError(f"there is no reference for llama.cpp's {self._architecture}; {_USE_AN_ENGINE}")
        with contained(f"building transformers' {self.model_type}"):
            settings = _settings(self.ffn) | _own_settings(self.model_type, self.ffn)
            config = transformers.AutoConfig.for_model(self.model_type, **settings)
            model = on_meta(transformers.MODEL_MAPPING[type(config)], config)
        yield model

    def _renamed(self, model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        renamed: dict[str, Tensor] = {}
        for ffn in (self.ffn, *self.ffn.shared):
            if any(projection.weight.name in tensors for projection in ffn.projections.values()):
                if ffn.mixture:
                    renamed |= _as_experts(model, ffn, tensors)
                else:
                    renamed |= _as_ffn(self._site_of(ffn), ffn, tensors)
        for role, weight in self.ffn.mixture.weights.items() if self.ffn.mixture else ():
            if weight.name in tensors:
                renamed[_name_ending(model, _ENDINGS[role])] = tensors[weight.name]
        return renamed

    def _site_of(self, ffn: LayerFfn) -> Site:
        for site in (site for entry in entries_for(self.model_type) for site in entry.sites):
            if role_of(site.at, int("expert" in site.at)) == ffn.role and site.gated == ffn.form.gated:
                return site
        raise UnconfirmedError(f"transformers' {self.model_type} has no such FFN")


def _settings(ffn: LayerFfn) -> dict[str, Any]:
    """Under each spelling that a twin may have. None of them names an activation, a clamp or a score."""
    settings: dict[str, Any] = {
        "hidden_size": ffn.hidden_size,
        "intermediate_size": ffn.intermediate_size,
        "n_inner": ffn.intermediate_size,
        "mlp_bias": bool(ffn.biases),
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "pad_token_id": None,
        "first_k_dense_replace": 0 if ffn.mixture else 1,
        "num_dense_layers": 0 if ffn.mixture else 1,
    }
    if not ffn.mixture:
        return settings | {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 1}
    routing = ffn.mixture.routing
    shared_width = sum(shared.intermediate_size or 0 for shared in ffn.shared)
    settings |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), ffn.experts)
    shared_count = shared_width // (ffn.intermediate_size or 1)
    settings |= dict.fromkeys(("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"), shared_count)
    return settings | {
        "moe_intermediate_size": ffn.intermediate_size,
        "shared_expert_intermediate_size": shared_width,
        "shared_intermediate_size": shared_width,
        "moe_k": routing.top_k,
        "route_scale": routing.scale,
        "num_experts_per_tok": routing.top_k,
        "norm_topk_prob": routing.renormalize,
        "routed_scaling_factor": routing.scale,
        "n_group": routing.groups,
        "topk_group": routing.groups_kept,
    }


def _own_settings(model_type: str, ffn: LayerFfn) -> dict[str, Any]:
    """What makes the one layer of these twins a layer like the FFN's."""
    first_mixture = 0 if ffn.mixture else 1
    match model_type:
        case "ernie4_5_moe":
            return {"moe_layer_start_index": first_mixture}
        case "gemma3n_text":
            shares = [extra.values["share"] for extra in ffn.extras if extra.kind == "sparsity"]
            return {"activation_sparsity_pattern": shares or [0.0], "num_kv_shared_layers": 0}
        case "gemma4_text" if ffn.mixture:
            return {
                "enable_moe_block": True,
                "top_k_experts": ffn.experts_per_token,
                "rms_norm_eps": ffn.mixture.norm_eps,
            }
        case "jamba":
            return {"expert_layer_offset": first_mixture, "attn_layer_offset": 0}
        case "lfm2" | "lfm2_moe":
            return {"layer_types": ["full_attention"], "block_auto_adjust_ff_dim": False}
        case "llama4_text":
            return {"moe_layers": [0] if ffn.mixture else [], "intermediate_size_mlp": ffn.intermediate_size}
        case "nemotron_h":
            return {"layers_block_type": ["mlp"]}
    return {}


def _name_ending(model: Any, endings: tuple[str, ...]) -> str:
    for name in model.state_dict():
        if name.endswith(endings):
            return str(name)
    raise UnconfirmedError(f"{type(model).__name__} has no {endings[0][1:]}")


def _as_ffn(site: Site, ffn: LayerFfn, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed: dict[str, Tensor] = {}
    for role, projection in sorted(ffn.projections.items()):
        # A twin without a gate of its own has it before up, in one matrix.
        module = f"{site.at.replace(NUMBER, '0')}.{getattr(site, role) or site.up}"
        if (matrix := tensors.get(projection.weight.name)) is not None:
            if f"{module}.weight" in renamed:
                matrix = torch.cat([renamed[f"{module}.weight"], matrix])
            renamed[f"{module}.weight"] = matrix.T if role in site.transposed else matrix
        if projection.bias and projection.bias.name in tensors:
            renamed[f"{module}.bias"] = tensors[projection.bias.name]
    return renamed


def _as_experts(model: Any, ffn: LayerFfn, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One expert, as a stack of one in the layout that transformers keeps in memory."""
    path = _name_ending(model, (".experts.down_proj",)).removesuffix(".down_proj")
    experts = model.get_submodule(path)
    is_transposed = getattr(experts, "is_transposed", True)  # Llama 4's are, and do not say so
    widening = [projection for role, projection in ffn.projections.items() if role != "down"]

    def joined(halves: list[Tensor]) -> Tensor:
        if getattr(experts, "is_concatenated", True):
            return torch.cat(halves, 1)
        return torch.stack(halves, 2).flatten(1, 2)

    renamed = {}
    for name, projections in (("gate_up_proj", widening), ("down_proj", [ffn.down])):
        matrix = joined([tensors[projection.weight.name] for projection in projections])
        renamed[f"{path}.{name}"] = matrix.mT if is_transposed else matrix
        if biases := [tensors[projection.bias.name] for projection in projections if projection.bias]:
            renamed[f"{path}.{name}_bias"] = joined(biases)
    return renamed
