"""Judge the channels of FFNs that are each other's peers: those at one place in the layers of one stack."""

from collections.abc import Iterator, Sequence

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.trained.marks import AT_START, CLOSER, SECOND, sample, ties_of
from ffn_inspect.trained.members import Member, glance_at, in_batches, look_closer, sampler_of, unless_unreadable
from ffn_inspect.trained.mistakes import Mistake, best_fit, explains, listed
from ffn_inspect.trained.results import NO_SIGNAL, PROOF, SIGN, TOO_WEAK, Doubt, Fault
from ffn_inspect.trained.sampling import Look
from ffn_inspect.trained.statistics import DEAD, Directions, Ranks

_SEARCHES = 6  # a stack, not counting those that find the mistake
_NEIGHBOURS = 4  # are sampled where fewer FFNs than this were asked for
_MOST_OWNERS = 128  # FFNs to which a matrix may belong
_FAINT = 2.5  # a tie that chance leaves in about one pair of 200, so that it is more likely weak than missing


class Stack:
    def __init__(self, checkpoint: Checkpoint, members: list[Member], all_ffns: Sequence[LayerFfn]) -> None:
        """`all_ffns` has those of the layers that were not asked for too."""
        self._checkpoint = checkpoint
        self._members = [member for member in members if not member.flaws]
        self._all_ffns = all_ffns
        self._neighbours: list[Member] = []
        self._faults: dict[Member, Fault] = {}
        self._strays: set[str] = set()  # the roles of the matrices that were found to belong elsewhere
        self._likely: Mistake | None = None
        self.is_untrained = False

    def judge(self) -> Iterator[Fault | Doubt]:
        if all(member.is_settled for member in self._members):
            return
        silent = [member for member in self._members if not member.has_signal]
        self._sample_neighbours()
        self.is_untrained = not self._has_signal()
        if self.is_untrained:
            for member in self._members:
                yield Doubt(subject="channels", reason=NO_SIGNAL, path=member.ffn.path)
            return
        list(in_batches(self._checkpoint, self._look_closer, silent))
        loose = [member for member in self._members if not member.is_settled]
        self._search(sorted(loose, key=lambda member: member.ties.weakest.strength))
        usual = self._usual_strength()
        size = sorted(member.size for member in self._peers)[len(self._peers) // 2]
        for member in loose:
            if member in self._faults:
                yield self._faults[member]
            elif member.ties.weakest.score < SIGN:
                yield self._without_tie(member, usual, size)

    @property
    def _peers(self) -> list[Member]:
        return self._members + self._neighbours

    def _look_closer(self, member: Member) -> None:
        look_closer(member, sampler_of(self._checkpoint, member.ffn, member.expert))

    def _sample_neighbours(self) -> None:
        if len(self._members) >= _NEIGHBOURS or all(member.ties.weakest.score >= SIGN for member in self._members):
            return
        own = {(member.ffn.path, member.expert) for member in self._members}
        others = [place for place in self._places_near(self._members[0]) if (place[0].path, place[1]) not in own]
        for ffn, expert in others[:_NEIGHBOURS]:
            neighbour = unless_unreadable(glance_at, self._checkpoint, ffn, expert)
            if isinstance(neighbour, Member):
                self._neighbours.append(neighbour)

    def _places_near(self, member: Member) -> list[tuple[LayerFfn, int | None]]:
        """The other experts of its layer, and its namesakes in other layers, the nearest first."""
        own, number = member.ffn, member.expert or 0
        places: list[tuple[int, LayerFfn, int | None]] = [
            (abs(ffn.layer - own.layer), ffn, member.expert) for ffn in self._all_ffns if ffn.path != own.path
        ]
        if member.expert is not None:
            places += [(abs(other - number), own, other) for other in range(own.experts or 0) if other != number]
        return [(ffn, expert) for _, ffn, expert in sorted(places, key=lambda place: place[0])]

    def _has_signal(self) -> bool:
        """Chance gives a sign in one of a few thousand FFNs, so it takes proof. One FFN stands for all silent ones."""
        if any(_is_trained(member) for member in self._peers):
            return True
        probe = self._members[len(self._members) // 2]
        sampler = sampler_of(self._checkpoint, probe.ffn, probe.expert)
        look_closer(probe, sampler, (CLOSER,))
        if probe.has_signal:
            look_closer(probe, sampler)
        if _is_trained(probe) or self._is_tied_at_start(probe):
            return True
        return self._find_mistake(probe, SECOND) or self._find_owner(probe, most=2)

    def _is_tied_at_start(self, member: Member) -> bool:
        return ties_of(self._sample(member.ffn, member.expert, AT_START)).weakest.score >= PROOF

    def _search(self, loose: list[Member]) -> None:
        searches = _SEARCHES
        for member in loose:
            if member in self._faults or self._find_mistake(member, CLOSER):
                continue
            self._find_owner(member, most=_MOST_OWNERS)
            searches -= 1
            if not searches:
                return

    def _find_mistake(self, member: Member, look: Look) -> bool:
        fit = best_fit(sampler_of(self._checkpoint, member.ffn, member.expert), look, self._likely)
        if fit:
            self._likely = fit.mistake
            # Code that we have not seen may well read its fused matrix in that way.
            is_proven = not (fit.mistake.kind == "mixed_gate" and member.ffn.is_gate_assumed)
            self._faults[member] = member.fault(
                fit.mistake.kind, fit.cause, fit.figures, fit.roles, is_proven=is_proven
            )
        return fit is not None

    def _find_owner(self, member: Member, most: int) -> bool:
        """Whether the one matrix without a tie was trained in another FFN."""
        role = member.ties.stranger
        if not role:
            return False
        own = self._sample(member.ffn, member.expert)
        stored = ties_of(own)
        for ffn, expert in self._places_near(member)[:most]:
            if (ffn.hidden_size, ffn.intermediate_size) != (member.ffn.hidden_size, member.ffn.intermediate_size):
                continue
            theirs = unless_unreadable(self._sample, ffn, expert)
            if isinstance(theirs, str) or theirs.keys() != own.keys():
                continue
            ties = ties_of(theirs | {role: own[role]})
            if explains(ties, stored):
                place = f"layer {ffn.layer}" if expert is None else f"expert {expert} of layer {ffn.layer}"
                figures = f"tie {stored.weakest.score:.1f} here, and {ties.best[role].score:.1f} in {place}"
                other = "layer" if expert == member.expert else "expert"
                cause = f"{role} belongs to another {other}"
                self._faults[member] = member.fault("unmatched_channels", cause, figures, (role,))
                self._strays.add(role)
                return True
        return False

    def _sample(self, ffn: LayerFfn, expert: int | None, look: Look = SECOND) -> dict[str, Directions]:
        return sample(sampler_of(self._checkpoint, ffn, expert), look)

    def _usual_strength(self) -> float:
        """That of the weakest tenth of the peers that have ties, so that a stack whose ties fade proves nothing."""
        tied = [member for member in self._peers if member.ties.weakest.score >= SIGN and member not in self._faults]
        strengths = sorted(member.ties.weakest.strength for member in tied)
        return strengths[len(strengths) // 10] if strengths else 0.0

    def _without_tie(self, member: Member, usual: float, usual_size: float) -> Fault | Doubt:
        ties, role = member.ties, member.ties.stranger
        if ties.weakest.score >= _FAINT:
            return member.doubt("channels", TOO_WEAK)
        count = ties.weakest.count
        is_dead = member.size < DEAD * usual_size or not count
        expected = Ranks((1 + usual) * count, count).score
        stands_out = expected >= PROOF + SIGN
        figures = f"tie {ties.weakest.score:.1f}"
        if stands_out:
            figures += f", where its peers reach {expected:.1f}"

        if self._is_tied_at_start(member):
            cause = "only the first channels were trained together, as when an FFN is widened or loaded in part"
            if is_dead or not stands_out:
                return member.doubt("channels", cause)
            return member.fault("unmatched_channels", cause, figures, ties.roles, is_proven=False)
        if is_dead:
            return member.doubt("channels", "the weights are dead")

        # The ties of a sound stack are often weakest at its ends.
        may_be_sound = _is_trained(member) and self._is_at_an_end(member.ffn)
        is_proven = (stands_out and not may_be_sound) or role in self._strays
        if role and len(ties.roles) == 3:
            others = [other for other in ties.roles if other != role]
            cause = f"{role} was not trained with {listed(others)}, or its channels are in another order"
            if not is_proven:
                cause += ", or training has not tied them"
            return member.fault("unmatched_channels", cause, figures, (role,), is_proven=is_proven)
        if not (stands_out or is_proven):
            return member.doubt("channels", TOO_WEAK)
        cause = f"{listed(ties.roles)} were not trained together"
        if not member.has_signal:
            cause += ", as when an FFN is never loaded"
        return member.fault("unmatched_channels", cause, figures, ties.roles, is_proven=is_proven)

    def _is_at_an_end(self, ffn: LayerFfn) -> bool:
        """An expert has the others of its layer to be measured against."""
        layers = [each.layer for each in self._all_ffns]
        return not ffn.experts and ffn.layer in (min(layers), max(layers))


def _is_trained(member: Member) -> bool:
    leans = member.leans
    return member.ties.strongest.score >= PROOF or bool(leans and max(leans.gate, leans.up) >= PROOF)
