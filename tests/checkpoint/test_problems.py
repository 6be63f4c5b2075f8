"""Damaged files: each is named when tolerated, and stops the reading when it would falsify the answer."""

import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open

from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.errors import InspectError
from fixtures.checkpoints import write_checkpoint, write_safetensors

INDEX = "model.safetensors.index.json"
FIRST, SECOND, LAST = (f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3))
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
shared_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": [stop - start] if shape is None else shape, "data_offsets": [start, stop]}


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({"weight_map": change(index["weight_map"])}))


def only_problem(folder):
    (problem,) = open_checkpoint(folder, tolerant=True).problems
    if problem.fatal:
        with pytest.raises(InspectError) as caught:
            open_checkpoint(folder)
        assert problem.message in caught.value.message
    else:
        assert open_checkpoint(folder).weights
    return problem


@pytest.mark.parametrize(
    ("content", "kind", "words"),
    [
        (b"", "truncated", "0 bytes"),
        (with_header({"a": entry(0, 4)})[:20], "truncated", "header alone"),
        (POINTER, "lfs_pointer", "LFS"),
        (b"GGUF\3\0\0\0" + bytes(40), "broken_header", "GGUF"),
        (b"\xff" * 16, "oversized_header", "100.0 MB"),
        (with_header(b"{]"), "broken_header", "malformed"),
        (with_header(b'{"\xff": 1}'), "broken_header", "broken"),
        (with_header(b'{"a":{"x":' + b"[" * 100_000), "broken_header", "broken"),
        (with_header({"a": entry(0, 4, shape=[-4])}, bytes(4)), "broken_header", "a: "),
        (with_header({"a": entry(0, 1, shape=[1] * 33)}, bytes(1)), "broken_header", "32"),
        (with_header({"__metadata__": {"step": 1}}), "broken_header", "__metadata__"),
        (with_header({"a": entry(0, 4, "F32", [2])}, bytes(4)), "inconsistent_header", "F32 [2]"),
        (with_header({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), "inconsistent_header", "b overlaps"),
        (with_header({"a": entry(0, 4), "b": entry(6, 8)}, bytes(8)), "inconsistent_header", "gap of 2"),
        (with_header({"a": entry(0, 4)}, bytes(9)), "trailing_bytes", "5 bytes"),
        (with_header({"a": entry(0, 4, "F3", [9])}, bytes(4)), "unknown_dtype", "F3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_file(tmp_path, content, kind, words):
    (tmp_path / "model.safetensors").write_bytes(content)
    problem = only_problem(tmp_path)
    assert (problem.kind, problem.fatal) == (kind, kind not in ("trailing_bytes", "unknown_dtype"))
    assert words in problem.message


def test_a_short_shard_names_the_tensors_hit_and_they_cannot_be_read(folder, tensors):
    (folder / LAST).write_bytes((folder / LAST).read_bytes()[:-130])
    problem = only_problem(folder)
    assert (problem.file, problem.tensors) == (LAST, tuple(tensors)[-2:])
    assert "130 bytes" in problem.message
    checkpoint = open_checkpoint(folder, tolerant=True)
    with pytest.raises(InspectError, match="ends before"):
        checkpoint.read(checkpoint.tensor(problem.tensors[0]))


@pytest.mark.parametrize(
    ("file", "content", "kind"),
    [
        ("config.json", b"", "broken_config"),
        ("config.json", b'{"a": 1,}', "broken_config"),
        ("config.json", b"[]", "broken_config"),
        ("config.json", b'{"a": "\xe9"}', "broken_config"),
        ("config.json", b'{"a":' * 33 + b"1" + b"}" * 33, "broken_config"),
        ("config.json", b"[" * 100_000, "broken_config"),
        ("config.json", POINTER, "lfs_pointer"),
        ("config.json", b'{"limit": [0, Infinity]}', "non_finite_json"),
        ("config.json", b'{"act": ["gelu"], "act": "silu"}', "duplicate_key"),
        ("adapter_config.json", b"{}", "leftover_adapter"),
        (INDEX, b'{"weight_map": {"a"', "broken_index"),
        (INDEX, b'{"weight_map": {"a": 1}}', "broken_index"),
        (INDEX, b'{"weight_map": {}}', "broken_index"),
        (INDEX, b'{"weight_map": {"a": "model-00001-of-00013.safetensors"}}', "stale_index"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_json_leaves_the_weights_readable(folder, file, content, kind):
    (folder / file).write_bytes(content)
    assert only_problem(folder).kind == kind
    assert len(open_checkpoint(folder, tolerant=True).weights) == 5


def test_missing_shard(folder, tensors):
    (folder / FIRST).unlink()
    problem = only_problem(folder)
    assert (problem.kind, problem.fatal, problem.tensors) == ("missing_shard", True, tuple(tensors)[:16])


def test_shards_without_an_index_are_counted_by_their_names(folder):
    (folder / INDEX).unlink()
    assert only_problem(folder).kind == "missing_index"
    (folder / SECOND).unlink()
    with pytest.raises(InspectError, match="only 2 of the 3"):
        open_checkpoint(folder)


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors", "..\\outside.safetensors"])
def test_a_shard_name_cannot_leave_the_folder(folder, name):
    write_safetensors(folder.parent / "outside.safetensors", {"secret": ("U8", (1,))})
    edit_index(folder, lambda names: names | {"secret": name.format(folder.parent)})
    assert only_problem(folder).kind == "escaping_shard"
    assert open_checkpoint(folder, tolerant=True).tensor("secret") is None


@pytest.mark.parametrize(
    ("change", "kind", "tensor"),
    [
        (lambda names: names | {"ghost": FIRST}, "missing_tensors", "ghost"),
        (lambda names: dict(list(names.items())[1:]), "unindexed_tensors", "embed.weight"),
        (lambda names: names | {"embed.weight": LAST}, "misplaced_tensors", "embed.weight"),
    ],
)
def test_index_against_shards(folder, change, kind, tensor):
    edit_index(folder, change)
    problem = only_problem(folder)
    assert (problem.kind, problem.tensors) == (kind, (tensor,))


def test_a_file_that_the_index_leaves_out(folder):
    write_safetensors(folder / "model-mtp-1.safetensors", {"mtp.weight": ("U8", (1,))})
    problem = only_problem(folder)
    assert (problem.kind, problem.tensors) == ("unindexed_file", ("mtp.weight",))


@pytest.mark.parametrize("overlay", ["a.safetensors", "z.safetensors"])
def test_of_two_copies_the_indexed_one_counts(folder, overlay):
    name = "layers.0.mlp.experts.1.up.weight"
    write_safetensors(folder / overlay, {name: ("F32", (4, 8))})
    edit_index(folder, lambda names: names | {name: overlay})
    problem, checkpoint = only_problem(folder), open_checkpoint(folder)
    assert (problem.kind, problem.file, problem.tensors) == ("duplicate_tensors", FIRST, (name,))
    assert (checkpoint.tensor(name).file, sum(weight.count for weight in checkpoint.weights)) == (overlay, 49)
    assert all(len(checkpoint.expert_ids(weight)) == 12 for weight in checkpoint.weights if weight.per_expert)


small = st.integers(0, 3)
entries = st.builds(
    lambda start, length, dtype, shape: entry(start, start + length, dtype, shape),
    small,
    small,
    st.sampled_from(["U8", "F16", "F4"]),
    st.none() | st.lists(small, max_size=2),
)


@settings(shared_folder, max_examples=400)
@given(st.dictionaries(st.sampled_from("abc"), entries), st.integers(0, 6))
def test_we_accept_the_headers_that_the_safetensors_library_accepts(tmp_path, header, size):
    (file := tmp_path / "model.safetensors").write_bytes(with_header(header, bytes(size)))
    is_sound = False
    with suppress(SafetensorError), safe_open(file, "numpy"):
        is_sound = True
    assert (not open_checkpoint(file, tolerant=True).problems) == is_sound


@shared_folder
@given(st.sampled_from(["config.json", INDEX, FIRST]), st.integers(0, 1500), st.binary(max_size=3), st.booleans())
def test_any_corruption_gives_an_answer_or_a_clear_error(tmp_path, tensors, file, place, junk, cut):
    path = write_checkpoint(tmp_path, {"model_type": "any"}, tensors, shards=3) / file
    content = path.read_bytes()
    place %= len(content)
    path.write_bytes(content[:place] + junk + (b"" if cut else content[place + len(junk) :]))
    problems = open_checkpoint(tmp_path, tolerant=True).problems
    try:
        open_checkpoint(tmp_path)
    except InspectError:
        assert any(problem.fatal for problem in problems)
    else:
        assert not any(problem.fatal for problem in problems)
