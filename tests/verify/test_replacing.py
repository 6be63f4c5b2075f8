import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ffn_inspect import InspectError, verify_model

MLP = "model.layers.0.mlp"
EDITS = {
    "output": lambda tensors, _: tensors.update({f"{MLP}.output": torch.ones(25, 64)}),
    "expected": lambda tensors, _: tensors[f"{MLP}.expected_output"][3, 3].mul_(2),
    "correct engine": lambda tensors, _: tensors[f"{MLP}.expected_output"].view(torch.int32).bitwise_and_(-2),
    "input": lambda tensors, _: tensors[f"{MLP}.input"].mul_(2),
    "another input": lambda tensors, _: tensors.update({"model.layers.1.mlp.input": torch.ones(2, 64)}),
    "metadata": lambda _, metadata: metadata.update(engine="mine"),
}


def rewrite(file, edit=lambda *_: None, keeps_digest=True):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    with safe_open(file, "pt") as opened:
        metadata = {key: value for key, value in opened.metadata().items() if keeps_digest or key != "digest"}
    edit(tensors, metadata)
    save_file(tensors, file, metadata)
    return file.read_bytes()


@pytest.fixture
def file(tiny, tmp_path):
    verify_model(tiny("llama"), export=tmp_path / "vectors.safetensors")
    return tmp_path / "vectors.safetensors"


@pytest.mark.parametrize("keeps_digest", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_export_is_kept(cli, tiny, file, edit, keeps_digest):
    content = rewrite(file, EDITS[edit], keeps_digest)
    outcome = cli("verify", tiny("llama"), "--export", file)
    assert (outcome.code, file.read_bytes()) == (2, content)
    assert "choose another name" in outcome.err


def test_an_untouched_export_is_replaced(tiny, file):
    rewrite(file, keeps_digest=False)
    verify_model(tiny("llama"), all_layers=True, export=file)
    assert "model.layers.1.mlp.input" in load_file(file)
    verify_model(tiny("mixtral"), export=file)
    assert f"{MLP}.input" not in load_file(file)


def test_an_edit_during_the_run_is_kept(tiny, file):
    def edit(label, *_):
        if label == "verifying":
            rewrite(file, EDITS["output"])

    with pytest.raises(InspectError, match="has been changed"):
        verify_model(tiny("llama"), export=file, progress=edit)
    assert f"{MLP}.output" in load_file(file)


def test_a_link_is_neither_followed_nor_replaced(tiny, file):
    for target in (file, file.with_name("absent")):
        link = file.with_name(f"link-to-{target.name}")
        link.symlink_to(target)
        with pytest.raises(InspectError, match="symbolic link"):
            verify_model(tiny("llama"), export=link)
        assert link.readlink() == target
