"""The Hub path, against a real HTTP server on loopback."""

import json
import time
import weakref
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, set_client_factory, snapshot_download
from huggingface_hub.utils import httpx
from huggingface_hub.utils._http import default_client_factory

from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.errors import InspectError
from ffn_inspect.formats.safetensors import header
from ffn_inspect.sources import hub as hub_module
from ffn_inspect.sources import retries
from ffn_inspect.sources.cache import Cache
from ffn_inspect.sources.listing import fetch_listing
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
    assert all(f"/resolve/{checkpoint.revision}/" in path for path in paths(served)[2:])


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
    assert sum(request.origin == "hub" for request in hub.requests) == 4 + 3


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
    assert len(served.requests) == (0 if offline else 2)


def test_small_files_get_a_local_folder(served, folder):
    local = open_checkpoint(REPO).source.local_folder(["config.json", "absent.json", "../x"])
    assert [(file.name, file.read_bytes()) for file in local.iterdir()] == [
        ("config.json", (folder / "config.json").read_bytes())
    ]


def test_an_unwritable_temporary_folder_is_named(served, folder, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(folder / "config.json"))
    with pytest.raises(InspectError, match="cannot write a temporary copy"):
        open_checkpoint(REPO).source.local_folder(["config.json"])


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
        (429, {}, "rate-limiting"),
        ("wrong_range", {}, "wrong byte range"),
        ("stall", {}, "stalled"),
        ("trickle", {}, "stalled"),
    ],
)
def test_lasting_faults_are_named(served, monkeypatch, fault, headers, words):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3 if words == "stalled" else 20)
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


@pytest.fixture
def clock(monkeypatch):
    """Waits between tries take no time, and add to `now`."""
    start = int(time.monotonic()) + 1  # after any wait that a thread of an earlier test has begun
    clock = SimpleNamespace(now=0.0, monotonic=lambda: start + clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(retries, "time", clock)
    return clock


@pytest.fixture
def llama(hub, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 4, "intermediate_size": 8}
    shapes = {"gate": (8, 4), "up": (8, 4), "down": (4, 8)}
    tensors = {f"model.layers.0.mlp.{role}_proj.weight": np.ones(shape, "float32") for role, shape in shapes.items()}
    hub.add(REPO, write_checkpoint(tmp_path / "llama", config, tensors, shards=3))
    return hub


@pytest.mark.parametrize("command", [("check",), ("diff", REPO), ("verify",), ("activations",)], ids=lambda c: c[0])
@pytest.mark.parametrize(
    ("fault", "headers"),
    [(503, {}), (429, {}), (429, {"Retry-After": "300"}), (429, {"Retry-After": "9999"}), ("html", {})],
)
def test_no_verdict_on_a_revision_that_was_not_resolved(llama, cli, clock, command, fault, headers):
    commit = open_checkpoint(REPO).revision
    llama.fail(fault, headers=headers)
    outcome = cli(*command, REPO)
    assert (outcome.code, outcome.out) == (2, "")
    assert f"--revision {commit}" in outcome.err
    assert cli("show", REPO).code == 0


def test_a_commit_or_offline_mode_gets_a_verdict_without_the_hub(llama, cli, monkeypatch):
    online = cli("check", REPO)
    assert online.code in (0, 1)
    llama.fail(503)
    assert cli("check", REPO, "--revision", llama.repos[REPO][0].commit) == online
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli("check", REPO).code == online.code


def test_no_verdict_on_an_old_commit_when_only_the_new_list_fails(served, folder):
    open_checkpoint(REPO)
    served.add(REPO, folder)
    served.fail(503, "/tree/")
    with pytest.raises(InspectError, match="cannot tell"):
        open_checkpoint(REPO).require_resolved()


@pytest.mark.parametrize("files", [[], ["model.safetensors.index.json"], [FIRST]])
def test_a_partial_download_gets_no_verdict(llama, cli, files):
    for file in ("config.json", *files):
        hf_hub_download(REPO, file, endpoint=llama.url)
    llama.fail(503)
    outcome = cli("check", REPO, "--revision", llama.repos[REPO][0].commit)
    assert (outcome.code, "only partly downloaded" in outcome.err) == (2, True)


@pytest.mark.parametrize("fault", ["html", "garble", "empty", 416])
@pytest.mark.parametrize("path", ["/revision/", "/tree/", "config", "index", FIRST])
def test_a_bad_answer_is_not_kept(served, folder, fault, path):
    served.fail(fault, path)
    with suppress(InspectError):
        open_checkpoint(REPO, tolerant=True)
    served.faults.clear()
    checkpoint, local = open_checkpoint(REPO, tolerant=True), open_checkpoint(folder)
    assert (checkpoint.config, checkpoint.weights, checkpoint.problems) == (local.config, local.weights, ())


@pytest.mark.parametrize("fault", ["html", 416])
@pytest.mark.parametrize("path", ["config", "index", FIRST])
def test_a_bad_answer_is_no_finding(llama, cli, fault, path):
    llama.fail(fault, path, origin="cdn" if path == FIRST else None)
    outcome = cli("check", REPO)
    assert (outcome.code, "is not the file" in outcome.err) == (2, True)


@pytest.mark.parametrize("file", ["tokenizer.json", "merges.txt"])
def test_a_bad_answer_for_a_tokenizer_is_not_kept(served, folder, file):
    (folder / file).write_text('{"long enough for a web page": true}')
    served.fail("garble", file, times=1)
    copies = [(open_checkpoint(REPO).source.local_folder([file]) / file).read_text() for _ in range(3)]
    assert copies[0] != copies[1] == copies[2] == (folder / file).read_text()
    assert sum(path.endswith(file) for path in paths(served)) == 2


def test_unchecked_entries_of_the_first_cache_format_are_not_served(served, monkeypatch):
    commit = served.repos[REPO][0].commit
    with monkeypatch.context() as first_format:
        first_format.setattr("ffn_inspect.sources.cache._FORMAT", "v1")
        cache = Cache(Path(constants.HF_ASSETS_CACHE) / "ffn-inspect" / "org--name")
        cache.put(f"{served.url} {commit}", f'{{"sha": "{commit}", "siblings": []}}'.encode())
    assert len(open_checkpoint(REPO, revision=commit).files) == 3


@pytest.mark.parametrize("siblings", [0, 2])
def test_files_are_listed_from_every_page_of_the_tree(served, folder, siblings):
    served.siblings, served.page_size = siblings, 2
    assert list(open_checkpoint(REPO).source.list_files()) == sorted(file.name for file in folder.iterdir())
    assert sum("/tree/" in path for path in paths(served)) == 3


def test_a_tree_may_hold_entries_of_other_types():
    def listed(*entries):
        transport = SimpleNamespace(get=lambda *_: (json.dumps(entries).encode(), None))
        return fetch_listing(transport, REPO, "commit").sizes

    assert listed({"type": "unknown", "path": "module"}, {"type": "file", "path": "a", "size": 3}) == {"a": 3}
    with pytest.raises(InspectError, match="not the Hub's list"):
        listed({"type": "file", "path": "a"})


def test_no_parsed_header_is_held_while_the_cache_is_written(served, monkeypatch):
    """Writing lets the other threads run, so all of them would hold one at once."""

    class Entries(dict):
        """Unlike a dict, it can be watched."""

    def watched_decode(text):
        entries = Entries(decode(text))
        watched.append(weakref.ref(entries))
        return entries

    source, decode, watched, held = open_checkpoint(REPO).source, header._decode, [], []
    monkeypatch.setattr(header, "_decode", watched_decode)
    monkeypatch.setattr(source, "keep", lambda _: held.extend(entries() for entries in watched))
    header.read_shard(source, next(name for name in source.list_files() if name.endswith(".safetensors")))
    assert held == [None]


def test_endless_pages_are_refused(served, monkeypatch):
    monkeypatch.setattr("ffn_inspect.sources.listing.PAGES_LIMIT", 5)
    served.page_size = 0
    assert "past the limit" in refusal()


@pytest.mark.parametrize("path", ["/revision/", "/tree/", "config", FIRST])
@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"RateLimit": '"api";r=0;t=299', "Retry-After": "5"}),
        (429, {"Retry-After": "299"}),
        (503, {"Retry-After": "299"}),
    ],
)
def test_a_rate_limit_is_waited_out_in_sight(llama, cli, clock, path, status, headers):
    llama.fail(status, path, times=2, headers=headers)
    outcome = cli("show", REPO, "--json")
    assert (outcome.code, outcome.json["model_type"], clock.now) == (0, "llama", 600)
    assert outcome.err.count("waiting 300 s\n") == 2


def test_the_clients_time_outs_are_used(served, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 70)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 300)
    seen, send = set(), httpx.Client.send

    def spy(client, request, **options):
        seen.add((request.method, "Range" in request.headers, request.extensions["timeout"]["read"]))
        return send(client, request, **options)

    monkeypatch.setattr(httpx.Client, "send", spy)
    open_checkpoint(REPO)
    assert seen == {("GET", False, 70), ("HEAD", False, 70), ("GET", False, 300), ("GET", True, 300)}


def test_the_clients_factory_is_used(served):
    set_client_factory(lambda: httpx.Client(headers={"X-Company": "yes"}))
    try:
        open_checkpoint(REPO)
    finally:
        set_client_factory(default_client_factory)
    assert {request.headers.get("X-Company") for request in served.requests} == {"yes"}


@pytest.mark.parametrize("token", ["", "hf_revoked"])
def test_a_private_model_is_read_from_the_clients_cache(llama, cli, monkeypatch, token):
    llama.repos[REPO][0].private = True
    commit = Path(snapshot_download(REPO, endpoint=llama.url, token=llama.token)).name
    monkeypatch.setenv("HF_TOKEN", token)
    checkpoint = open_checkpoint(REPO)
    assert (len(checkpoint.files), "answered from the cache" in checkpoint.notes[0]) == (3, True)
    assert cli("diff", REPO, REPO).code == 2
    assert cli("diff", REPO, REPO, "--revision", commit).code == 0


def test_a_shard_costs_the_hub_one_request_without_a_range(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_module, "PART", 1000)
    values = np.arange(2600, dtype="float32")
    hub.add(REPO, write_checkpoint(tmp_path, {}, {"w": values}))
    open_checkpoint(REPO)
    hub.requests.clear()
    checkpoint = open_checkpoint(REPO)  # from the cache, so that eight parts at once want the address
    assert checkpoint.read(checkpoint.tensor("w")) == values.tobytes()
    resolved = [request for request in hub.requests if request.origin == "hub" and "/resolve/" in request.path]
    assert ["Range" in request.headers for request in resolved] == [False]


@pytest.mark.hub
def test_a_real_model():
    checkpoint = open_checkpoint("google-t5/t5-small")
    weight = next(weight for weight in checkpoint.weights if weight.name.endswith("wi.weight"))
    assert weight.shape == (checkpoint.config["d_ff"], checkpoint.config["d_model"]) == (2048, 512)


def test_open_models_share_their_connections(served, folder):
    """Or each would keep its own sockets open, until the process has no descriptors left."""
    checkpoints = [open_checkpoint(served.add(f"org/copy{number}", folder)) for number in range(8)]
    connections = {(request.origin, request.port) for request in served.requests}
    assert len(connections) < 2 * len(checkpoints)  # each model needs the Hub and its CDN
