import numpy
import pytest

from ffn_inspect.activations.rivals.field import Candidate
from ffn_inspect.activations.rivals.judge import Judge
from ffn_inspect.activations.rivals.results import Contest
from ffn_inspect.activations.rivals.scores import Scores
from ffn_inspect.activations.rivals.statistics import Estimator, student_quantile
from ffn_inspect.compute.probing.rivals import Variant
from ffn_inspect.forms import Form


@pytest.mark.parametrize(
    ("tail", "freedom", "tabled"), [(0.025, 2, 4.303), (0.001, 6, 5.208), (0.0005, 20, 3.850), (0.001, 120, 3.160)]
)
def test_quantiles_are_those_of_the_printed_tables(tail, freedom, tabled):
    assert student_quantile(tail, freedom) == pytest.approx(tabled, abs=1e-3)


def test_the_standard_error_holds_for_correlated_tokens():
    """The mean of sums of 8 neighbouring unit noises has the deviation 8/√n. Ignoring the overlap gives √8/√n."""
    generator, tokens = numpy.random.default_rng(0), 1600
    texts = (numpy.convolve(generator.normal(size=tokens + 7), numpy.ones(8), "valid") for _ in range(300))
    estimator = Estimator(tokens, comparisons=10)
    estimates = [estimator.difference(text, numpy.zeros(tokens)) for text in texts]
    assert numpy.mean([estimate.standard_error for estimate in estimates]) == pytest.approx(8 / 40, rel=0.06)
    assert sum(estimate.is_below(0) for estimate in estimates) <= 2  # 0.3 are expected


@pytest.mark.parametrize(("tokens", "is_clear"), [(1600, True), (256, False)])
def test_one_ruinous_batch_does_not_hide_a_difference_that_all_of_many_show(tokens, is_clear):
    losses, own = numpy.full(tokens, 5.0), numpy.full(tokens, 3.0)
    losses[:30] = 1000
    estimator = Estimator(tokens, comparisons=6)
    assert estimator.difference(losses, own).is_above(0.05) == is_clear
    assert estimator.difference(own, losses).is_below(-0.05) == is_clear


@pytest.mark.parametrize(
    ("loss", "log_rank", "context_free_loss", "status"),
    [
        (2.0, 0.5, 5, "beaten"),
        (2.99, 0.9, 5, "fits"),  # certain, but tiny
        (2.0, 1.0, 5, "unknown"),  # only less sure
        (2.0, 0.5, 1.5, "unknown"),  # no better than frequencies
        (numpy.nan, 0.5, 5, "fits"),
    ],
)
def test_what_it_takes_to_beat_the_config(loss, log_rank, context_free_loss, status):
    def scores(loss, log_rank):
        return Scores(numpy.full(400, loss), numpy.full(400, log_rank))

    def candidate(activation):
        return Candidate(activation, Variant(Form(False, activation)), (0,), ())

    judge = Judge(scores(3.0, 1.0), context_free_loss, Estimator(400, comparisons=2))
    tried = {candidate("gelu"): scores(loss, log_rank), candidate("relu"): scores(9.0, 4.0)}
    assert judge.decide(Contest(form=Form(False, "silu"), places=(), status="unknown"), tried).status == status
