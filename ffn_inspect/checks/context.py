"""What every rule is given: the inspection of one model, and the user's options."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct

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

    def known_at(self, site: Site | None) -> Known | None:
        return next((known for known in self.inspection.architecture.known if known.site == site), None)

    def has_own_code(self, ffn: LayerFfn) -> bool:
        known = self.known_at(ffn.site)
        return bool(known and known.overridden)
