"""Tensors that are saved under other names than the built model has."""

from safetensors.torch import save_file

from ffn_inspect import inspect_model
from fixtures.own_source import FOLLOWED, build, source

TWO_STACKS = """        self.inner = nn.ModuleDict({"eye": nn.ModuleList([Layer(config, 0)]), "text": self.layers})
        del self.layers
    _checkpoint_conversion_mapping = {"^eye": "inner.eye", r"^inner(?!\\.(eye|text))": "inner.text"}
"""


def test_prefixes_that_the_class_converts(tmp_path):
    tensors = build(tmp_path, source(*FOLLOWED["glu"]) + TWO_STACKS, depth=2).state_dict()
    saved = {name.replace("inner.eye", "eye").replace("inner.text", "inner"): each for name, each in tensors.items()}
    save_file(saved, tmp_path / "model.safetensors")
    answers = {ffn.path: ffn.basis for ffn in inspect_model(tmp_path).layer_ffns}
    assert answers == dict.fromkeys(["eye.0.mlp", "inner.0.mlp", "inner.1.mlp"], "code")
