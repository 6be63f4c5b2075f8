"""Compare the values of two FFNs, member by member, and of the weights beside them."""

from functools import cached_property

from msgspec import Struct

from ffn_inspect.checkpoint.matrices import Matrix, StoredMatrix, UndecodableError, open_weight, stored_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.reconcile import may_have_zero_biases
from ffn_inspect.diff.auxiliary_weights import Auxiliary
from ffn_inspect.diff.basis import Basis
from ffn_inspect.diff.classify_change import classify, classify_selection_bias, left_behind
from ffn_inspect.diff.input_norm import NormComparison, read_norm
from ffn_inspect.diff.job import Job
from ffn_inspect.diff.mapped import Mapped
from ffn_inspect.diff.member import Function, MemberComparison, Parts, function_of
from ffn_inspect.diff.merges import judge_merge
from ffn_inspect.diff.pairing import Counterparts, Expert
from ffn_inspect.diff.results import IDENTICAL, Verdict
from ffn_inspect.diff.rotation import rotated_alone
from ffn_inspect.diff.same_bytes import same_bytes
from ffn_inspect.diff.sampling import shared_members
from ffn_inspect.diff.structure import hides_extras, misturned

_READ_THE_NORM = ("router", "shared_gate", "latent_down")
_WRITE_THE_STREAM = ("latent_up", "output_bias")


class Outcome(Struct, frozen=True):
    """Of one FFN or expert. It is `complete` if every part that both sides have has a verdict."""

    verdicts: dict[str, Verdict]
    output_error: float | None
    complete: bool = True

    @property
    def is_same(self) -> bool:
        return all(verdict.is_same for verdict in self.verdicts.values())


def open_both(job: Job, both: Auxiliary) -> tuple[Matrix, Matrix]:
    # A quantized matrix of one row has to stay a row, as its scales run along it. So does one that reads the norm.
    is_row = both.a.layout or both.b.layout or both.part == "shared_gate"
    squeeze = both.a.shape != both.b.shape or not is_row
    return (
        open_weight(job.a, both.a, expert=both.expert, transposed=both.transposed[0], squeeze=squeeze),
        open_weight(job.b, both.b, expert=both.expert, transposed=both.transposed[1], squeeze=squeeze),
    )


def judge(job: Job, both: Auxiliary, a: Matrix, b: Matrix) -> Verdict | None:
    if same_bytes(a, b):
        return IDENTICAL
    try:
        if both.part == "selection_bias":
            return classify_selection_bias(a, b, job.tolerance)
        # The numbers of experts are right or wrong.
        verdict, _ = classify(a, b, 0.0 if both.part == "hash_table" else job.tolerance)
        return judge_merge(job, both.place, a, b, verdict)
    except UndecodableError as error:
        job.ledger.skip(error.message, both.place)
        return None


class FfnComparer:
    """Several threads may compare members at once."""

    def __init__(self, job: Job, pair: Counterparts, auxiliary: list[Auxiliary]) -> None:
        self.job = job
        self.pair = pair
        self._basis, self.norm = self._compare_norms(auxiliary)
        network = pair.a.mixture.routing.network if pair.a.mixture else ()
        if network and network[0] != "linear" and not self._basis.is_same:
            change = "a rescaled norm or a rotation"
            job.ledger.skip(f"what {change} does to the router, which is not linear in its input", pair.place)
        self.beside = {both: verdict for both in auxiliary if (verdict := self._judge_beside(both))}
        own_weights_agree = all(
            verdict.relation == "identical" for both, verdict in self.beside.items() if both.place == pair.place
        )
        self._same_function = own_weights_agree and _function(pair.a) == _function(pair.b)

    def _compare_norms(self, auxiliary: list[Auxiliary]) -> tuple[Basis, dict[str, Verdict]]:
        job, pair = self.job, self.pair
        a, b = read_norm(job.a, pair.a), read_norm(job.b, pair.b)
        if a and b and a.weight.shape == b.weight.shape:
            readers = [open_both(job, both) for both in auxiliary if self._reads_the_norm(both)]
            for number in shared_members(pair)[:1] if not self._has_latent_experts else ():
                ours, theirs = self.parts_of_a(number), self.parts_of_b(number)
                readers += [(ours[role], theirs[role]) for role in ("gate", "up") if role in ours and role in theirs]
            return NormComparison(job, pair, a, b, readers).run()
        rotation = job.rotations.get(pair.a.stack)
        return Basis() if rotation is None else Basis.of_rotation(rotation, job.rotation_errors[pair.a.stack]), {}

    @property
    def _has_latent_experts(self) -> bool:
        return self.pair.a.extra("latent") is not None

    def _reads_the_norm(self, both: Auxiliary) -> bool:
        """A router with a scale of its own also has a norm of its own."""
        mixture = self.pair.a.mixture
        if mixture is None or "router_scale" in mixture.weights:
            return False
        return both.part in (*_READ_THE_NORM, mixture.routing.matrix_roles[0])

    def open(self, both: Auxiliary) -> tuple[Matrix, Matrix]:
        """What B should hold by A, and what it holds."""
        a, b = open_both(self.job, both)
        if self._reads_the_norm(both):
            return self._basis.reader(a), b
        return self._basis.writer(a) if both.part in _WRITE_THE_STREAM else a, b

    def _judge_beside(self, both: Auxiliary) -> Verdict | None:
        expected, b = self.open(both)
        verdict = judge(self.job, both, expected, b)
        if verdict and verdict.relation in ("changed", "unrelated"):
            if isinstance(expected, Mapped):
                verdict = left_behind(open_both(self.job, both)[0], expected, b, self.job.tolerance) or verdict
            verdict = rotated_alone(both.part, expected, b, verdict, self._basis)
        return verdict

    def parts_of_a(self, number: Expert) -> dict[str, Matrix]:
        return self.pair.a.matrices(self.job.a, number)

    def parts_of_b(self, number: Expert) -> dict[str, Matrix]:
        return self.pair.b.matrices(self.job.b, number)

    def compare(self, a: Parts, b: Parts) -> Outcome:
        _prefetch([*a.values(), *b.values()])
        shared = [part for part in a if part in b and a[part].shape == b[part].shape]
        verdicts = {part: IDENTICAL if part in shared else Verdict("reshaped") for part in a if part in b}
        basis = Basis() if self._has_latent_experts else self._basis
        is_whole = len(shared) == len(a) == len(b) and self._same_function and basis.is_same
        if is_whole and all(same_bytes(a[part], b[part]) for part in shared):
            return Outcome(self._with_orientation(verdicts), 0.0)
        try:
            judged, error = MemberComparison(self.job, self.pair, a, b, basis, self._functions).run()
            for part, verdict in judged.items():
                verdicts[part] = judge_merge(self.job, self.pair.place, a[part], b[part], verdict)
            verdicts |= self._lone_biases(a, b)
        except UndecodableError as fault:
            self.job.ledger.skip(fault.message, self.pair.place)
            return Outcome({part: IDENTICAL for part in shared if same_bytes(a[part], b[part])}, None, complete=False)
        if folded := self._folded_roles():
            self.job.ledger.skip(f"{' and '.join(folded)}, into which multipliers may be folded", self.pair.place)
            verdicts = {part: verdict for part, verdict in verdicts.items() if part.removesuffix("_bias") not in folded}
        return Outcome(self._with_orientation(verdicts), error, complete=not folded)

    def _folded_roles(self) -> list[str]:
        """llama.cpp's converter multiplies Falcon-H1's constants into its matrices."""
        multiplier = self.pair.a.extra("multiplier") or self.pair.b.extra("multiplier")
        if multiplier and hides_extras(self.pair, self.job.a, self.job.b):
            return list(multiplier.values)
        return []

    def confirm_zero_biases(self, number: Expert) -> None:
        for name, checkpoint, ffn in (("A", self.job.a, self.pair.a), ("B", self.job.b, self.pair.b)):
            if doubt := ffn.doubt_about_zero_biases(checkpoint, number):
                self.job.ledger.skip(f"{name}: {doubt}", self.pair.place)

    @cached_property
    def _functions(self) -> list[Function]:
        one, other = function_of(self.job.a, self.pair.a), function_of(self.job.b, self.pair.b)
        return [one, other] if one and other else []

    def _lone_biases(self, a: Parts, b: Parts) -> dict[str, Verdict]:
        """Those that the headers had to excuse, as a quantizer may have added them, but that are not zero."""
        verdicts: dict[str, Verdict] = {}
        for ffn, own, other, lacking in ((self.pair.a, a, b, "B"), (self.pair.b, b, a, "A")):
            if may_have_zero_biases(ffn):
                lone = [part for part in own if part.endswith("_bias") and part not in other]
                missing = Verdict("missing", detail=f"not in {lacking}")
                verdicts |= {part: missing for part in lone if own[part].values().any()}
        return verdicts

    def _with_orientation(self, verdicts: dict[str, Verdict]) -> dict[str, Verdict]:
        for part in ("gate", "up", "down"):
            verdict = verdicts.get(part)
            if verdict and verdict.is_same and (name := misturned(self.pair, part)):
                detail = f"{name} stores it the other way round from its model's code"
                verdicts[part] = Verdict("transposed", verdict.error, detail)
        return verdicts


def _function(ffn: LayerFfn) -> object:
    return ffn.form, [(extra.kind, extra.values) for extra in ffn.extras if not extra.is_of_storage]


def _prefetch(matrices: list[Matrix]) -> None:
    """Ask the Hub for all of a member's tensors at once."""
    remote = [stored for stored in stored_of(matrices) if stored.checkpoint.source.repo_id]
    if remote:
        list(remote[0].checkpoint.source.map(StoredMatrix.prefetch, remote))
