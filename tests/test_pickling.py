"""Results, checkpoints and errors can be copied and sent to another process, and take no secret along."""

import copy
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import msgspec
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file

import ffn_inspect
from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.errors import InspectError, RefusedError, UnreachableError
from ffn_inspect.formats.problems import UnreadableError
from fixtures.hub_fixture import hub as hub
from fixtures.readers import with_tokenizer

REPO, TOKEN = "org/name", "hf_secret"
UP = "model.layers.0.mlp.up_proj.weight"
COMMANDS = {
    "inspect": ffn_inspect.inspect_model,
    "params": ffn_inspect.count_params,
    "check": ffn_inspect.check_model,
    "verify": ffn_inspect.verify_model,
    "diff": lambda model: ffn_inspect.diff_models(model, model),
    "activations": lambda model: ffn_inspect.measure_activations(model, tokens=32),
}


@pytest.fixture
def folder(tiny, tmp_path):
    return with_tokenizer(tiny("llama"), tmp_path / "llama")


@pytest.fixture(params=["local", "hub"])
def model(request, folder, monkeypatch):
    if request.param == "local":
        return folder
    request.getfixturevalue("hub").add(REPO, folder)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return REPO


def copies(value):
    return pickle.loads(pickle.dumps(value)), copy.deepcopy(value)


def contents(result):
    """All that a result holds, down to the way to its files."""
    return msgspec.to_builtins(result, enc_hook=lambda other: getattr(other, "stored", None) or repr(other))


def up_bytes(checkpoint):
    return bytes(checkpoint.read(checkpoint.tensor(UP)))


def written_bytes(folder):
    return load_file(folder / "model.safetensors")[UP].tobytes()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_copy_of_a_result_holds_the_same(model, command):
    result = COMMANDS[command](model)
    assert [contents(copied) for copied in copies(result)] == [contents(result)] * 2
    assert TOKEN.encode() not in pickle.dumps(result)


def test_a_copy_of_a_checkpoint_reads_weights(model, folder):
    inspection = ffn_inspect.inspect_model(model)
    checkpoints = [*copies(open_checkpoint(model)), *(copied.checkpoint for copied in copies(inspection))]
    assert set(map(up_bytes, checkpoints)) == {written_bytes(folder)}


def test_a_relative_path_outlasts_a_change_of_directory(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    pickled = pickle.dumps(open_checkpoint(folder.name))
    monkeypatch.chdir(folder)
    assert up_bytes(pickle.loads(pickled)) == written_bytes(folder)


def test_checkpoints_results_and_errors_cross_a_process_pool(model, folder):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        read_there = pool.submit(up_bytes, open_checkpoint(model)).result()
        read_here = up_bytes(pool.submit(ffn_inspect.inspect_model, model).result().checkpoint)
        checked = pool.submit(ffn_inspect.check_model, model).result()
        error = pool.submit(open_checkpoint, " ").exception()
    assert read_there == read_here == written_bytes(folder)
    assert checked == ffn_inspect.check_model(model)
    assert error.hint.startswith("give a Hub id")


def test_a_pickle_holds_no_token_password_or_signed_address(hub, folder, monkeypatch):
    hub.add(REPO, folder)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    checkpoint = open_checkpoint(REPO, progress=lambda *_: None)
    up_bytes(checkpoint)
    assert any(TOKEN in str(request.headers) for request in hub.requests)
    assert any(request.origin == "cdn" for request in hub.requests)
    pickled = pickle.dumps(checkpoint)
    assert [secret for secret in (TOKEN, hub.cdn_url, constants.ENDPOINT) if secret.encode() in pickled] == []


def test_a_copy_of_a_stand_in_is_still_unresolved(hub, folder):
    hub.add(REPO, folder)
    open_checkpoint(REPO)
    hub.fail(500, "/revision/")
    for copied in copies(open_checkpoint(REPO)):
        with pytest.raises(InspectError, match="cannot tell what main"):
            copied.require_resolved()


@pytest.mark.parametrize(
    "error",
    [
        *(kind("what", "next step") for kind in (InspectError, RefusedError, UnreachableError)),
        UnreadableError("truncated", "a.safetensors", "what", "next step"),
    ],
)
def test_an_error_keeps_its_class_and_hint(error):
    for copied in copies(error):
        assert (type(copied), str(copied), copied.hint, vars(copied)) == (type(error), "what", "next step", vars(error))
