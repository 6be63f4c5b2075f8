"""What every rule is given: the inspection of one model, and the user's options."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checks.expectations import Expectations
from ffn_inspect.checks.gaps import Gaps
from ffn_inspect.checks.places import lies_in
from ffn_inspect.detect.architecture import Known
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.forms.spec import Spec
from ffn_inspect.progress import Progress

if TYPE_CHECKING:
    from ffn_inspect.checks.values.scan import Scan
    from ffn_inspect.trained.results import Study


class Options(Struct, frozen=True, kw_only=True):
    reads_values: bool
    layers: Sequence[range] | None
    tp: Sequence[int]
    specs: Sequence[Spec]
    expectations: Expectations | None
    progress: Progress


class Context:
    def __init__(self, inspection: Inspection, options: Options) -> None:
        self.inspection = inspection
        self.options = options
        self.checkpoint = inspection.checkpoint
        self.config = inspection.architecture.config
        # Whether the catalog has seen the code that loads this model.
        self.is_catalogued = any(not known.overridden for known in inspection.architecture.known)
        self.ffn_weights = inspection.ffn_weights
        self.stored_ffns = [ffn for ffn in inspection.layer_ffns if ffn.is_stored]
        self.gaps = Gaps(inspection, self.ffn_weights)
        # Those whose shapes can be believed. A fault of the others is reported as its cause.
        self.ffns = [ffn for ffn in self.stored_ffns if not lies_in(f"{ffn.path}.", self.gaps.obscured)]
        self.routed_ffns = [ffn for ffn in self.ffns if ffn.role == "routed_experts"]

    @cached_property
    def scan(self) -> "Scan":
        from ffn_inspect.checks.values.scan import scan_weights

        return scan_weights(self.inspection, self.options.layers, self.options.progress)

    @cached_property
    def study(self) -> "Study":
        from ffn_inspect.trained.settling import settling_notes, with_gates_settled
        from ffn_inspect.trained.study import study_weights

        layers = self.options.layers
        ffns = with_gates_settled(self.checkpoint, self.ffns)
        asked = [ffn for ffn in ffns if layers is None or any(ffn.layer in span for span in layers)]
        study = study_weights(self.checkpoint, asked, all_ffns=ffns, progress=self.options.progress)
        return replace(study, notes=(*study.notes, *settling_notes(asked)))

    @property
    def study_if_made(self) -> "Study | None":
        return vars(self).get("study")

    def known_at(self, site: Site | None) -> Known | None:
        return next((known for known in self.inspection.architecture.known if known.site == site), None)

    def has_own_code(self, ffn: LayerFfn) -> bool:
        known = self.known_at(ffn.site)
        is_read = any(ffn.site is read.site for read in self.inspection.architecture.from_code)
        return is_read or bool(known and known.overridden)
