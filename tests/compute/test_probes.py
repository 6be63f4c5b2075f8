import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ffn_inspect.compute.extras import NO_EXTRAS
from ffn_inspect.compute.forward import Matrices
from ffn_inspect.compute.mixture import choose
from ffn_inspect.compute.probing.mixture_probes import probes_routed_like, router_probes, steadiest
from ffn_inspect.compute.probing.probes import SCALES, Ruler, errors_by_scale, noise, probes_for, ruler_for
from ffn_inspect.detect.routing.rule import Mixture, Routing

SEEDS = st.integers(10, 1000)


@given(seed=SEEDS, size=st.floats(1e-3, 1e2))
def test_probes_reach_each_scale_whatever_the_size_of_the_weights(seed, size):
    gate = size * noise(512, 64, seed)
    matrices = Matrices(gate, gate, gate.T)
    x = probes_for(matrices, ruler_for(matrices, NO_EXTRAS, []))
    assert (x @ gate.T).reshape(len(SCALES), -1).std(-1).tolist() == pytest.approx(SCALES, rel=0.1)


@given(seed=SEEDS, score=st.sampled_from(["softmax", "sigmoid", "sqrt_softplus"]), top_k=st.integers(1, 8))
def test_a_mixtures_probes_share_their_experts(seed, score, top_k):
    mixture = Mixture(stack="", layer=0, path="", routing=Routing(score=score, top_k=top_k), basis="catalog")
    parts = {"router": 0.02 * noise(32, 256, seed)}
    wide = router_probes(mixture, parts, 256)
    few = probes_routed_like(mixture, parts, steadiest(mixture, parts, wide), Ruler(gain=0.32))
    assert len(choose(mixture, parts, *few).experts.unique()) == top_k
    assert len(choose(mixture, parts, *wide).experts.unique()) >= 30


def test_each_scale_is_judged_apart():
    expected = torch.tensor([[3.0, 4.0], [3000.0, 4000.0], [0.0, 0.0], [0.0, 0.0]])
    found = expected + torch.tensor([[0.0, 1.0], [0.0, 1.0], [0.0, 0.0], [0.0, 1.0]])
    assert errors_by_scale(found, expected, [1, 2, 3, 4]) == pytest.approx({1: 0.2, 2: 2e-4, 4: torch.inf})
