"""The bound on chance, P(score ≥ t) ≤ exp(-t²/2), on values as unlike independent normal ones as can be."""

import itertools
import math

import numpy as np
import pytest

from ffn_inspect.trained.results import PROOF
from ffn_inspect.trained.routers import read_router
from ffn_inspect.trained.statistics import diagonal_ranks, directions, lean, tie

TRIALS = 1500


def awkward_rows(rng, kind):
    noise = rng.standard_normal((64, 32))
    rows = {
        "one axis": noise + 30 * rng.standard_normal(32),
        "heavy tails": rng.standard_cauchy((64, 32)),
        "few distinct rows": noise[rng.integers(3, size=64)],
    }
    return rows[kind].astype(np.float32)


def assert_within_bound(scores):
    for level in (1, 2, 3):
        allowed = len(scores) * math.exp(-(level**2) / 2)
        assert np.count_nonzero(np.array(scores) >= level) <= allowed


@pytest.mark.parametrize("kind", ["one axis", "heavy tails", "few distinct rows"])
def test_rows_with_random_signs_do_not_lean(kind):
    rng = np.random.default_rng(0)
    rows = awkward_rows(rng, kind)
    signs = rng.choice(np.float32([-1, 1]), (TRIALS, 64, 1))
    assert_within_bound([lean(directions(rows * sign)) for sign in signs])


@pytest.mark.parametrize("kind", ["one axis", "heavy tails", "few distinct rows"])
def test_a_random_pairing_is_no_tie(kind):
    rng = np.random.default_rng(0)
    rows = awkward_rows(rng, kind)
    assert_within_bound([tie(directions(rows), directions(rng.permutation(rows))).score for _ in range(TRIALS)])


def test_over_all_pairings_ranks_have_the_mean_of_exponential_variables():
    likeness = np.random.default_rng(0).random((5, 5)).astype(np.float32)
    totals = [diagonal_ranks(likeness[:, order]).total for order in itertools.permutations(range(5))]
    assert np.mean(totals) == pytest.approx(5)


@pytest.mark.parametrize("experts", [4, 8, 32])
def test_a_router_that_is_unrelated_to_its_experts_is_not_called_misrouted(experts):
    rng = np.random.default_rng(0)
    common = rng.standard_normal((3, 128))
    for _ in range(200):
        router, leans = (rng.standard_t(3, (experts, 128)) + rng.standard_normal((experts, 3)) @ common for _ in "ab")
        assert read_router(router.astype(np.float32), leans.astype(np.float32)).misrouting is None


def test_the_threshold_is_the_documented_one():
    assert round(PROOF, 1) == 7.1
