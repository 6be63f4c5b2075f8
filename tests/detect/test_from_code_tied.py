"""Layers that share one FFN, as MobiLlama's do."""

import pytest
from safetensors.torch import save_model

from ffn_inspect import check_model, count_params
from fixtures.own_source import FOLLOWED, build, source, write

GLU = source(*FOLLOWED["glu"])
TIED = {
    "assigned": GLU + "        for layer in self.layers: layer.mlp = self.layers[0].mlp\n",
    "handed over": GLU.replace("self.mlp = Ffn(config, layer_idx)", "self.mlp = mlp")
    .replace("def __init__(self, config, layer_idx)", "def __init__(self, config, mlp)")
    .replace("self.layers = ", "mlp = Ffn(config, 0); self.layers = ")
    .replace("Layer(config, n)", "Layer(config, mlp)"),
}


@pytest.mark.parametrize("way", TIED)
def test_an_ffn_that_is_saved_once_is_missing_from_no_layer(tmp_path, way):
    model = build(tmp_path, TIED[way])
    save_model(model, tmp_path / "model.safetensors")
    assert check_model(tmp_path).findings == ()
    assert count_params(tmp_path).total == sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("way", TIED)
def test_a_config_alone_gives_no_count(tmp_path, way):
    write(tmp_path, TIED[way])
    assert count_params(tmp_path).ffn is None


@pytest.mark.parametrize("extra", ["", " if n >= 0"])
def test_copies_of_one_expert_are_neither_tied_nor_alone(tmp_path, extra):
    init = f"one = Expert(c); self.experts = nn.ModuleList([copy.deepcopy(one) for n in range(4){extra}])"
    expert = "import copy\ndef Expert(c):\n    return nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 8))"
    model = build(tmp_path, source(init, "return dispatch(self.experts, x)", expert))
    (tmp_path / "model.safetensors").unlink()
    assert count_params(tmp_path).ffn == sum(parameter.numel() for parameter in model.layers.parameters())
