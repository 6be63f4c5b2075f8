"""The Hub path, against a real HTTP server on loopback."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, snapshot_download

from ffn_inspect.checkpoint import hub as hub_module
from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.errors import InspectError
from fixtures.checkpoints import write_checkpoint
from fixtures.hub_fixture import hub as hub

REPO, FIRST = "org/name", "model-00001-of-00003.safetensors"


@pytest.fixture
def served(hub, folder):
    hub.add(REPO, folder, revisions=("main", "refs/pr/1"))
    return hub


def paths(hub):
    return [request.path for request in hub.requests]


def refusal(model=REPO, **options):
    with pytest.raises(InspectError) as caught:
        open_checkpoint(model, **options)
    return f"{caught.value.message}; {caught.value.hint}"


@pytest.mark.parametrize(
    "model",
    [
        REPO,
        f"{REPO}@refs/pr/1",
        f"hf://{REPO}@main/config.json",
        f"hf.co/{REPO}",
        f"https://huggingface.co/{REPO}/tree/refs%2Fpr%2F1",
        f"https://huggingface.co/{REPO}/resolve/main/config.json?download=true",
        "{endpoint}/org/name/",
    ],
)
def test_ids_and_urls_give_what_the_folder_gives(served, folder, model):
    checkpoint = open_checkpoint(model.format(endpoint=served.url))
    assert (checkpoint.weights, checkpoint.revision) == (open_checkpoint(folder).weights, served.repos[REPO][0].commit)
    assert all(f"/resolve/{checkpoint.revision}/" in path for path in paths(served)[1:])


def test_a_url_of_another_host_is_refused_unasked(served):
    assert "not the URL" in refusal(f"{served.cdn_url}/{REPO}?token=secret")
    assert "secret" not in refusal(f"{served.cdn_url}/{REPO}?token=secret")
    assert not served.requests


def test_subfolder(hub, folder):
    hub.add(REPO, folder.parent)
    assert "--subfolder: model" in refusal()
    assert len(open_checkpoint(REPO, subfolder="model").weights) == 5
    assert "no folder x" in refusal(subfolder="x")


def test_neither_shards_nor_a_large_index_are_fetched_whole(hub, tmp_path):
    names = (f"model.layers.{n // 100}.mlp.experts.{n % 100}.up_proj.weight" for n in range(9000))
    folder = write_checkpoint(tmp_path, {}, dict.fromkeys(names, ("BF16", (512, 512))), shards=3)
    assert open_checkpoint(hub.add(REPO, folder)).weights == open_checkpoint(folder).weights
    headers = sum(8 + int(np.fromfile(file, "<u8", 1)[0]) for file in folder.glob("*.safetensors"))
    assert hub.bytes_sent(r"\.safetensors$") == headers
    assert hub.bytes_sent("index") < (folder / "model.safetensors.index.json").stat().st_size / 2
    assert sum(request.origin == "hub" for request in hub.requests) == 3 + 3


def test_nothing_is_fetched_twice_until_the_commit_changes(served, tmp_path):
    commit = open_checkpoint(REPO).revision
    served.requests.clear()
    open_checkpoint(REPO, tolerant=True)
    open_checkpoint(REPO, revision=commit)
    assert paths(served) == [f"/api/models/{REPO}/revision/main"]
    served.add(REPO, write_checkpoint(tmp_path / "new", {"new": True}, {}))
    assert open_checkpoint(REPO).config == {"new": True}


def test_a_damaged_or_unwritable_cache_is_harmless(served, monkeypatch, folder):
    expected = open_checkpoint(REPO).weights
    for file in Path(constants.HF_ASSETS_CACHE).rglob("*"):
        if file.is_file():
            file.write_bytes(file.read_bytes().replace(b"up", b"xx"))
    assert open_checkpoint(REPO).weights == expected
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(folder / "config.json"))
    assert open_checkpoint(REPO).weights == expected


def test_offline(served, monkeypatch):
    expected = open_checkpoint(REPO).weights
    served.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = open_checkpoint(REPO)
    assert (checkpoint.weights, checkpoint.notes) == (expected, ("answered from the cache, as offline mode is on",))
    assert "offline mode" in refusal("org/other")
    assert not served.requests


def test_unreachable(served):
    open_checkpoint(REPO)
    served.__exit__()
    assert "cannot reach" in open_checkpoint(REPO).notes[0]
    assert "cannot reach" in refusal("org/other")


@pytest.mark.parametrize("offline", [False, True])
def test_downloaded_files_are_read_from_the_clients_cache(served, tensors, monkeypatch, offline):
    snapshot = snapshot_download(REPO, endpoint=served.url)
    served.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    checkpoint = open_checkpoint(REPO)
    assert checkpoint.read(checkpoint.tensor("embed.weight")) == tensors["embed.weight"].tobytes()
    assert checkpoint.source.local_folder(["config.json"]) == Path(snapshot)
    assert len(served.requests) == (0 if offline else 1)


def test_small_files_get_a_local_folder(served, folder):
    local = open_checkpoint(REPO).source.local_folder(["config.json", "absent.json", "../x"])
    assert [(file.name, file.read_bytes()) for file in local.iterdir()] == [
        ("config.json", (folder / "config.json").read_bytes())
    ]


@pytest.mark.parametrize(("access", "words"), [("gated", "is gated"), ("private", "private or does not exist")])
def test_a_token_opens_a_closed_model_and_stays_off_the_cdn(hub, folder, monkeypatch, access, words):
    hub.add(REPO, folder, **{access: True})
    assert words in refusal()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    checkpoint = open_checkpoint(REPO)
    checkpoint.read(checkpoint.tensor("embed.weight"))
    assert {"Authorization" in request.headers for request in hub.requests if request.origin == "cdn"} == {False}
    assert "was not found" in refusal("org/other")


def test_a_malformed_token_is_not_shown(served, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret é")
    assert "token" in refusal() and "secret" not in refusal()


def test_missing_revision(served):
    assert "no revision v9" in refusal(revision="v9")


@pytest.mark.parametrize("fault", ["drop", "cut", 503, 429])
@pytest.mark.parametrize("path", ["/api/", "config", FIRST])
def test_passing_faults_are_retried(served, folder, fault, path):
    served.fail(fault, path, times=2, origin="cdn" if path == FIRST else None)
    assert open_checkpoint(REPO).weights == open_checkpoint(folder).weights


@pytest.mark.parametrize(
    ("fault", "headers", "words"),
    [
        ("drop", {}, "dropping the connection"),
        (451, {"X-Error-Message": "blocked"}, "HTTP 451: blocked"),
        (500, {}, "HTTP 500"),
        (429, {"Retry-After": "3600"}, "try again in 3600 s"),
        (429, {"RateLimit": '"resolvers";r=0;t=240'}, "try again in 240 s"),
        ("wrong_range", {}, "wrong byte range"),
        ("stall", {}, "stalled"),
        ("trickle", {}, "stalled"),
    ],
)
def test_lasting_faults_are_named(served, monkeypatch, fault, headers, words):
    monkeypatch.setattr("ffn_inspect.checkpoint.transport.LONGEST_SILENCE", 1 if words == "stalled" else 20)
    served.fail(fault, FIRST, origin="cdn", headers=headers)
    assert words in refusal(tolerant=True)


def test_a_web_page_for_an_answer(served):
    served.fail("html")
    assert "not the Hub's list of files" in refusal()


def test_ignored_ranges_are_caught_before_the_body(hub, tmp_path):
    hub.add(REPO, write_checkpoint(tmp_path, {}, {"huge": ("U8", (10**10,))}))
    hub.fail("ignore_range")
    assert "ignores Range requests, so model.safetensors" in refusal()
    assert hub.bytes_sent() < 10**8  # what fits in the sockets' buffers


@pytest.mark.parametrize(("size", "words"), [(0, "holds 0 bytes"), (2000, "lacks its last")])
def test_truncation_shows_over_http(served, folder, size, words):
    (folder / FIRST).write_bytes((folder / FIRST).read_bytes()[:size])
    assert words in refusal()


def test_a_large_read_goes_in_parts_that_survive_cuts_and_expiry(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_module, "PART", 1000)
    values = np.arange(2600, dtype="float32")
    checkpoint = open_checkpoint(hub.add(REPO, write_checkpoint(tmp_path, {}, {"w": values})))
    hub.requests.clear()
    hub.signature += 1
    hub.fail("cut", times=2, origin="cdn")
    reports = []
    raw = checkpoint.read_weight(checkpoint.weights[0], progress=lambda _, *amounts: reports.append(amounts))
    assert (raw.values.data, reports[-1], hub.bytes_sent()) == (values.tobytes(), (10400, 10400), 10400)


@pytest.mark.hub
def test_a_real_model():
    checkpoint = open_checkpoint("google-t5/t5-small")
    weight = next(weight for weight in checkpoint.weights if weight.name.endswith("wi.weight"))
    assert weight.shape == (checkpoint.config["d_ff"], checkpoint.config["d_model"]) == (2048, 512)
