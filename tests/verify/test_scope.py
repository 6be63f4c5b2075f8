"""What a verdict is about: the class that the config names, and the tensors that were read."""

import pytest
import transformers
from safetensors.torch import load_file

from ffn_inspect import inspect_model, verify_model
from fixtures.readers import with_tokenizer


def with_prefix(prefix):
    def rename(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[prefix + name.removeprefix("model.")] = tensors.pop(name)

    return rename


@pytest.mark.parametrize("prefix", ["model.", "transformer.", ""])
@pytest.mark.parametrize(
    ("named", "meant"),
    [
        *((name, name) for name in ("LlamaForCausalLM", "LlamaModel", "LlamaForQuestionAnswering")),
        ("LLaMAForCausalLM", "LlamaForCausalLM"),
        (None, "LlamaForCausalLM"),
    ],
)
def test_names_verify_only_if_from_pretrained_loads_them(tiny, altered, prefix, named, meant):
    folder = altered(tiny("llama"), with_prefix(prefix), architectures=named and [named])
    _, info = getattr(transformers, meant).from_pretrained(folder, output_loading_info=True)
    is_random = any(".mlp." in name for name in info["missing_keys"])
    assert verify_model(folder).status == ("unconfirmed" if is_random else "verified")


def test_the_verdict_counts_layers_and_tensors(cli, tiny):
    unread = sum("layers.0.mlp." not in name for name in load_file(tiny("llama") / "model.safetensors"))
    words = f"the FFNs of 1 of 2 layers; {unread} other tensors were not read"
    assert f"verified  {words}" in cli("verify", tiny("llama")).out
    counts = {"layers": 1, "total_layers": 2, "experts": 0, "total_experts": 0, "unread_tensors": unread}
    assert cli("verify", tiny("llama"), "--json").json["coverage"] == counts | {"text": words}


def test_the_verdict_counts_experts(tiny):
    names = load_file(tiny("mixtral") / "model.safetensors")
    some, every = verify_model(tiny("mixtral")), verify_model(tiny("mixtral"), all_layers=True, all_experts=True)
    assert some.coverage.experts == len(some.blocks[1].experts) < some.coverage.total_experts
    assert some.coverage.unread_tensors == len(names) - 1 - 3 * some.coverage.experts
    assert every.coverage.experts == every.coverage.total_experts
    assert every.coverage.unread_tensors == sum("block_sparse_moe" not in name for name in names)


@pytest.mark.parametrize(
    ("command", "view"),
    [("verify", "text"), ("verify", "json"), *(("activations", view) for view in ("text", "json", "html"))],
)
def test_every_view_has_the_coverage_and_the_checkpoints_notes(cli, tiny, tmp_path, command, view):
    folder = with_tokenizer(tiny("llama"), tmp_path / "model")
    (folder / "consolidated.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    (note,) = inspect_model(folder).notes
    words = " ".join(cli(command, folder, "--format", view).out.split())
    assert note in words
    assert f"the FFNs of {1 if command == 'verify' else 2} of 2 layers" in words
