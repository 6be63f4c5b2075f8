"""From the scores of a form and its rivals to a verdict."""

import math

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.activations.rivals.field import Candidate
from ffn_inspect.activations.rivals.results import MARGIN, Contest, Rival, Verdict
from ffn_inspect.activations.rivals.scores import Scores
from ffn_inspect.activations.rivals.statistics import Estimate, Estimator


class Judge(Struct, frozen=True):
    own: Scores
    context_free_loss: float
    estimator: Estimator

    def decide(self, contest: Contest, tried: dict[Candidate, Scores]) -> Contest:
        """`contest` comes as unknown, with its form and places."""
        rivals = sorted((self._rival(*entry) for entry in tried.items()), key=lambda rival: rival.difference)
        contest = replace(contest, rivals=tuple(rivals))
        leader = rivals[0]
        if leader.verdict == "better":
            losses = {candidate.name: scores.losses for candidate, scores in tried.items()}
            best = losses.pop(leader.name)
            tied = [name for name in losses if not self.estimator.difference(losses[name], best).is_above(MARGIN)]
            return replace(contest, status="beaten", best=leader.name, tied=tuple(tied))
        reason = self._doubt(rivals)
        if reason:
            return replace(contest, reason=reason)
        return replace(contest, status="fits", tied=tuple(rival.name for rival in rivals if rival.verdict == "tied"))

    def _rival(self, candidate: Candidate, scores: Scores) -> Rival:
        difference = self.estimator.difference(scores.losses, self.own.losses)
        slip = candidate.variant.slip
        return Rival(
            name=candidate.name,
            form=candidate.variant.form,
            arrangement=slip.text if slip else None,
            places=candidate.places,
            loss=scores.loss if math.isfinite(difference.mean) else math.inf,
            difference=difference.mean,
            standard_error=difference.standard_error,
            uncertainty=difference.uncertainty,
            verdict=self._verdict(scores, difference),
        )

    def _verdict(self, scores: Scores, difference: Estimate) -> Verdict:
        """On a text that is foreign to a model, damage can lower the loss just by making the model less sure.

        So a better rival must also predict the text, and rank the right tokens higher.
        """
        if difference.is_above(MARGIN):
            return "worse"
        if not difference.is_below(-MARGIN):
            return "tied"
        ranks_higher = self.estimator.difference(scores.log_ranks, self.own.log_ranks).is_below(0)
        return "better" if ranks_higher and scores.loss < self.context_free_loss else "doubtful"

    def _doubt(self, rivals: list[Rival]) -> str | None:
        leader = rivals[0]
        if min(self.own.loss, leader.loss) >= self.context_free_loss:
            return (
                "under no form does the model predict the text better than its token frequencies do: "
                "it is untrained, or broken in another way, or the text is foreign to it"
            )
        if leader.difference < -MARGIN or self.own.loss >= self.context_free_loss:
            return f"{leader.name} has a lower loss, but not clearly a better prediction; more text may tell"
        if all(rival.verdict == "tied" for rival in rivals):
            return "the text tells none of the rivals from the config's form; more text may"
        return None
