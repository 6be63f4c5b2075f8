"""A right engine verifies in any order of summation, and a near miss still does not."""

import pytest
from safetensors.torch import load_file
from torch.nn.functional import gelu

from ffn_inspect import verify_model
from ffn_inspect.compute.probing.probes import noise
from ffn_inspect.compute.probing.summing import sum_error
from ffn_inspect.forms.formulas import relative_error
from fixtures import engine
from fixtures.engine import Engine
from fixtures.summing import with_one_accumulator

ONE_LAYER = {"num_hidden_layers": 1, "head_dim": 16}
MIXTRAL = ("w1", "w3", "w2")


@pytest.fixture
def verify_engine(monkeypatch, tmp_path):
    monkeypatch.setattr(engine, "linear", lambda x, matrix, bias=None: with_one_accumulator(x, matrix.T))

    def verify(folder, **settings):
        verify_model(folder, export=tmp_path / "vectors.safetensors")
        port = Engine(load_file(folder / "model.safetensors"), **settings)
        answers = port.answer(tmp_path / "vectors.safetensors", tmp_path / "answers.safetensors", parts=True)
        return verify_model(folder, against=answers)

    return verify


def test_the_engine_adds_term_by_term():
    left, right = noise(3, 500), noise(500, 4, seed=1)
    assert with_one_accumulator(left, right).equal(sum(left[:, term, None] * right[term] for term in range(500)))


@pytest.mark.parametrize("terms", [512, 7168, 53248])
@pytest.mark.parametrize("mean", [0, 1])
def test_the_bound_is_above_the_error_of_one_accumulator_and_near_it(terms, mean):
    left, right = noise(16, terms) + mean, noise(terms, 16, seed=1) + mean
    error = relative_error(with_one_accumulator(left, right), left.double() @ right.double())
    assert sum_error(terms) / 4 < error < sum_error(terms)


@pytest.mark.parametrize(("hidden", "intermediate"), [(18432, 48), (48, 53248)])
def test_a_wide_ffn(tiny, verify_engine, hidden, intermediate):
    folder = tiny("gemma", hidden_size=hidden, intermediate_size=intermediate, **ONE_LAYER)
    (verdict,) = verify_engine(folder, combine=engine.geglu_tanh).engine
    assert verdict.status == "verified"
    assert max(verdict.errors.values()) > 1e-6  # so the order of summation did matter
    assert all(rival.refuted for rival in verdict.rivals)


def test_a_mixture_of_hidden_size_7168(tiny, verify_engine):
    folder = tiny(
        "mixtral", hidden_size=7168, intermediate_size=16, num_local_experts=4, hidden_act="gelu", **ONE_LAYER
    )
    right = verify_engine(folder, names=MIXTRAL, combine=lambda g, u: gelu(g) * u)
    assert [verdict.status for verdict in right.engine] == ["verified"] * 2
    wrong = verify_engine(folder, names=MIXTRAL, combine=engine.geglu_tanh)
    assert wrong.engine[-1].status == "mismatch"
    assert wrong.engine[-1].mistake == "wrong activation: gelu_tanh"


def test_a_misplaced_clamp_shows_in_a_mixture_of_hidden_size_7168(tiny, verify_engine):
    folder = tiny("deepseek_v4", hidden_size=7168, moe_intermediate_size=16, n_routed_experts=4, **ONE_LAYER)
    settings = {"names": MIXTRAL, "score": "sqrt", "scale": 1.5}
    assert verify_engine(folder, combine=engine.clamped_before, **settings).status == "verified"
    assert verify_engine(folder, combine=engine.clamped_after, **settings).status == "mismatch"
