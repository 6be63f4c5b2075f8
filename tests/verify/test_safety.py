"""What `verify` and `activations` promise of any checkpoint: no code unasked, no exhaustion, safe threads."""

import io
import json
import logging
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from huggingface_hub import constants
from transformers import dynamic_module_utils
from transformers.integrations import hub_kernels

from ffn_inspect import InspectError, measure_activations, verify_model
from ffn_inspect.compute.model_code import limits
from ffn_inspect.compute.model_code.classes import sealed
from ffn_inspect.verify.references.skeleton import _for_ffns_only
from fixtures.hub_fixture import hub  # noqa: F401
from fixtures.readers import with_tokenizer

NESTED = {"model_type": "blip_vision_model", "auto_map": {"AutoModel": "own.X"}, "_name_or_path": "."}
OWN = """
open({marker!r}, "w").close()
from transformers import BlipVisionConfig, CLIPVisionConfig, CLIPVisionModel

class X(CLIPVisionModel):
    config_class = BlipVisionConfig
"""


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def repository(tiny, tmp_path, marker, monkeypatch):
    """A model with an `own.py`, in the current folder, and a stdin that says yes and must stay unread."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    monkeypatch.setattr(sys, "stdin", stdin := io.StringIO("y\n" * 20))

    def write(model_type, **settings):
        folder = with_tokenizer(tiny(model_type), tmp_path / "repository")
        config = json.loads((folder / "config.json").read_text())
        for key, value in settings.items():
            config[key] = (config.get(key) or {}) | value if isinstance(value, dict) else value
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "own.py").write_text(OWN.format(marker=str(marker)))
        monkeypatch.chdir(folder)
        return folder

    yield write
    assert stdin.tell() == 0


@pytest.mark.parametrize("command", ["verify", "activations"])
def test_code_that_a_part_names_is_not_run(cli, repository, marker, hub, command):  # noqa: F811
    folder = repository("llava", vision_config=NESTED)
    for model in (folder, hub.add("org/nested", folder)):
        outcome = cli(command, model)
        assert outcome.code == 2
        assert "needs the repository's own code" in " ".join((outcome.out + outcome.err).split())
    assert not marker.exists()


def test_trust_reaches_a_part_in_that_repository_and_ends_with_the_call(repository, marker, tmp_path, monkeypatch):
    folder = repository("llava", vision_config=NESTED)
    assert "only a part does" in verify_model(folder, trust_remote_code=True).blocks[0].reason
    (tmp_path / "own.py").write_text("raise RuntimeError('the code of another folder')")
    monkeypatch.chdir(tmp_path)
    assert measure_activations(folder, tokens=16, trust_remote_code=True).tokens == 16
    assert marker.exists()
    with pytest.raises(InspectError, match="needs the repository's own code"):
        measure_activations(folder, tokens=16)


def test_a_class_that_trusted_code_registered_is_not_run_unasked(repository, monkeypatch):
    class Registered(transformers.LlamaConfig):
        __module__ = "transformers_modules.earlier.own"

    monkeypatch.setitem(transformers.CONFIG_MAPPING._extra_content, "registered", Registered)
    folder = repository("llama")
    change(folder / "config.json", model_type="registered")
    assert "needs the repository's own code" in verify_model(folder).blocks[0].reason


def test_a_tokenizers_code_is_not_run(cli, repository, marker):
    folder = repository("llama")
    change(folder / "tokenizer_config.json", tokenizer_class="X", auto_map={"AutoTokenizer": ["own.X", "own.X"]})
    cli("activations", folder, "--tokens", 16)
    assert not marker.exists()


def test_no_loader_of_code_works_even_if_told_to_trust(repository, marker):
    folder = repository("llama", auto_map={"AutoConfig": "own.X"})
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate" / "generate.py").write_text(OWN.format(marker=str(marker)))
    loaders = [
        lambda: dynamic_module_utils.get_class_from_dynamic_module("own.X", folder),
        lambda: transformers.GenerationMixin().load_custom_generate(folder, trust_remote_code=True),
        lambda: hub_kernels.get_kernel("org/kernel", allow_all_kernels=True),
    ]
    for load in loaders:
        with pytest.raises(InspectError, match=r"was not run|never loaded"), sealed("failed"):
            load()
    with sealed("failed"):
        assert type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)).__name__ == "LlamaConfig"
    assert not marker.exists()


def test_trusted_code_finds_stdin_empty(repository):
    with pytest.raises(InspectError, match="EOFError"), sealed("failed", trust_remote_code=True):
        input()


@pytest.mark.parametrize(
    ("model_type", "settings", "limit"),
    [
        ("qwen2", {"num_hidden_layers": 10**9, "layer_types": None}, "10,000"),
        ("llama", {"num_labels": 10**9}, "500,000"),
        ("llava", {"vision_config": {"num_labels": 10**9}}, "500,000"),
        ("llama", {"backbone_config": {"depths": [2, 10**9]}}, "10,000"),
        ("albert", {"num_hidden_groups": 10**4, "inner_group_num": 10**4}, "too many tensors"),
    ],
)
def test_a_huge_count_is_refused(cli, repository, monkeypatch, model_type, settings, limit):
    monkeypatch.setattr(limits, "_SPARE_PARAMETERS", 500)
    folder = repository(model_type, **settings)
    for command in ("verify", "activations"):
        outcome = cli(command, folder)
        words = " ".join((outcome.out + outcome.err).split())
        assert outcome.code == 2
        assert limit in words and "the limit is" in words


def test_missing_weights_are_not_allocated(repository):
    with pytest.raises(InspectError, match=r"the config describes .* values"):
        measure_activations(repository("llama", vocab_size=10**10))


def test_a_classifier_of_many_labels_works(repository):
    names = ["layers" if number == 21_000 else f"class {number}" for number in range(22_000)]
    folder = repository("llama", id2label=dict(enumerate(names)), label2id={name: n for n, name in enumerate(names)})
    assert verify_model(folder).status == "verified"
    change(folder / "config.json", id2label=None, label2id=None, num_labels=100_000)
    assert measure_activations(folder, tokens=16).tokens == 16


def shared_state():
    switches = constants.HF_HUB_OFFLINE, torch.get_float32_matmul_precision(), torch.get_default_dtype()
    return sys.stdout, sys.stdin, logging.Logger.handle, __import__, torch.nn.Module.register_parameter, *switches


def test_threads_get_what_one_would_and_leave_the_process_as_it_was(repository, tiny):
    folder, mixture = repository("llama"), tiny("mixtral")
    calls = [
        lambda: verify_model(folder).blocks,
        lambda: verify_model(mixture).blocks,
        lambda: measure_activations(folder, tokens=64, dtype="bfloat16").ffns,
    ]
    alone = [call() for call in calls]
    torch.set_float32_matmul_precision("medium")
    try:
        before = shared_state()
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(lambda call: call(), calls * 2)) == alone * 2
        assert shared_state() == before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_another_thread_is_heard_and_builds_whole_models(capsys, caplog):
    def speak(words):
        print(words)
        logging.getLogger("bystander").warning(words)
        warnings.warn(words, stacklevel=1)
        return bool(constants.HF_HUB_OFFLINE)

    def is_tied():
        sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=True, **sizes))
        return model.lm_head.weight is model.model.embed_tokens.weight

    was_offline = bool(constants.HF_HUB_OFFLINE)
    with (
        warnings.catch_warnings(record=True, action="always") as warned,
        ThreadPoolExecutor(1) as pool,
        sealed("failed"),
        _for_ffns_only(transformers.LlamaForCausalLM, ()),
    ):
        assert speak("ours")
        assert pool.submit(speak, "theirs").result() == was_offline
        assert pool.submit(is_tied).result()
    assert capsys.readouterr().out == "theirs\n"
    assert caplog.messages == [str(warning.message) for warning in warned] == ["theirs"]
