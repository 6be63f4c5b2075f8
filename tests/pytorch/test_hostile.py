"""A damaged or hostile file gets one clear error, and nothing in it runs."""

import io
import os
import pickle
import tracemalloc
import zipfile
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ffn_inspect import InspectError
from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.formats.pytorch import legacy, pickles, state_dict, zipped

STATE = {"a": torch.arange(12.0).reshape(3, 4), "b": torch.arange(6).reshape(2, 3).T}


class Calls:
    def __init__(self, function, *arguments, state=None):
        self.reduced = function, arguments, state

    def __reduce__(self):
        return self.reduced


def saved(value, is_zipped=True, **options):
    stream = io.BytesIO()
    torch.save(value, stream, _use_new_zipfile_serialization=is_zipped, **options)
    return stream.getvalue()


def repacked(changes, compression=zipfile.ZIP_STORED):
    """`STATE`, with members replaced, added, or removed by `None`."""
    with zipfile.ZipFile(io.BytesIO(saved(STATE))) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, content in (members | changes).items():
            if content is not None:
                archive.writestr(f"archive/{name}", content)
    return stream.getvalue()


def with_pickle(body):
    return repacked({"data.pkl": b"\x80\x02" + body + b"."})


def with_view(offset, shape, strides, state=None):
    _, (storage, *_) = torch.zeros(12).__reduce_ex__(2)
    arguments = storage, offset, shape, strides, False, OrderedDict()
    return saved({"a": Calls(torch._utils._rebuild_tensor_v2, *arguments, state=state)})


def write(folder, content):
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "pytorch_model.bin").write_bytes(content)
    return folder


@pytest.mark.parametrize("command", ["show", "params", "check", "diff", "verify", "activations"])
@pytest.mark.parametrize(("is_zipped", "protocol"), [(True, 2), (False, 4)])
def test_no_command_runs_a_pickles_code(tmp_path, cli, command, is_zipped, protocol):
    marker = tmp_path / "ran"
    write(tmp_path, saved(STATE | {"c": Calls(os.mkdir, str(marker))}, is_zipped, pickle_protocol=protocol))
    outcome = cli(command, tmp_path, tmp_path) if command == "diff" else cli(command, tmp_path)
    assert outcome.code == 2
    assert f"{os.name}.mkdir" in outcome.err
    assert not marker.exists()
    torch.load(tmp_path / "pytorch_model.bin", weights_only=False)
    assert marker.exists()


UNSUPPORTED = {
    "torch.nn.modules.linear.Linear": lambda: saved(torch.nn.Linear(2, 2)),
    "_rebuild_sparse_tensor": lambda: saved({"a": torch.eye(2).to_sparse()}),
    "_rebuild_meta_tensor": lambda: saved({"a": torch.ones(2, device="meta")}),
    "ComplexDoubleStorage": lambda: saved({"a": torch.ones(2, dtype=torch.complex128)}),
    "conjugated": lambda: saved({"a": torch.ones(2, dtype=torch.complex64).conj()}),
    "not a dict": lambda: saved([torch.ones(2)]),
    "its keys are generator": lambda: saved({"generator": STATE}),
    "compressed": lambda: repacked({"data.pkl": bytes(10**7)}, zipfile.ZIP_DEFLATED),
    "big-endian": lambda: repacked({"byteorder": b"big"}),
    "TorchScript": lambda: repacked({"constants.pkl": b""}),
    "without the data.pkl": lambda: repacked({"data.pkl": None}),
    "expanded view": lambda: with_view(0, (10**9, 10**9), (0, 0)),
    r"strides \[1, 1\]": lambda: with_view(0, (6, 6), (1, 1)),
    "33 axes": lambda: with_view(0, (1,) * 33, (1,) * 33),
    "changes a tensor": lambda: with_view(0, (12,), (1,), state=(torch.ones(1),) * 3),
    "1,001 characters": lambda: saved({"a" * 1001: torch.ones(1)}),
    "256 times over": lambda: saved(dict.fromkeys(map(str, range(400)), torch.ones(10**5))),
}
DAMAGED = {
    "holds 0 bytes": lambda: b"",
    "do not end in a zip": lambda: saved(STATE)[:-30],
    "lacks its last 5 bytes": lambda: saved(STATE, False)[:-5],
    "ends within its pickle": lambda: saved(STATE, False)[:200],
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "not a file that torch.save wrote": lambda: pickle.dumps(list(range(99))),
    "storage 1 is missing": lambda: repacked({"data/1": None}),
    "holds 3 bytes, but the pickle says 48": lambda: repacked({"data/0": b"abc"}),
    "two members called data/0": lambda: repacked({"DATA/0": bytes(48)}),
    "reaches to byte 52 of a storage of 48": lambda: with_view(1, (3, 4), (4, 1)),
    "are not sizes": lambda: with_view(11, (12,), (-1,)),
    "one stride for each axis": lambda: with_view(0, (3, 4), (1,)),
    "numbers a value 4,294,967,295": lambda: with_pickle(b"Nr\xff\xff\xff\xff"),
    "has no end": lambda: with_pickle(b"\x96" + b"\xff" * 8),
    "has not made": lambda: with_pickle(b"h\x05"),
    "opcode 0x69": lambda: with_pickle(b"(ios\nmkdir\n"),
    "not a storage": lambda: with_pickle(b"NQ"),
}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_what_is_not_read_is_refused_by_name_and_is_no_finding(tmp_path, message):
    with pytest.raises(InspectError, match=f"^pytorch_model.bin .*{message}"):
        open_checkpoint(write(tmp_path, UNSUPPORTED[message]()), tolerant=True)


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_one_error_and_a_finding(tmp_path, cli, message):
    with pytest.raises(InspectError, match=f"pytorch_model.bin .*{message}"):
        open_checkpoint(write(tmp_path, DAMAGED[message]()))
    outcome = cli("check", tmp_path, "--json")
    assert outcome.code == 1
    assert [finding["code"] for finding in outcome.json["findings"]] in (["FFN102"], ["FFN103"], ["FFN104"])


@pytest.mark.parametrize("is_zipped", [True, False])
def test_check_finds_a_wrong_prefix_of_a_storage(tmp_path, is_zipped):
    content = bytearray(saved({"a": torch.ones(12)}, is_zipped))
    position = content.index(b"archive/data/0") - 30 if is_zipped else len(content) - 48 - 8
    content[position] ^= 1
    (problem,) = open_checkpoint(write(tmp_path, content), tolerant=True).problems
    assert problem.kind == "broken_header"


def test_another_programs_bin_file_is_not_called_broken(tmp_path, cli):
    (tmp_path / "ggml-model.bin").write_bytes(b"lmgg" + bytes(100))
    assert cli("check", tmp_path / "ggml-model.bin").code == 2


BOMBS = {
    "deep tuple as a key": b"})" + b"\x85" * 100_000 + b"Ns",
    "tuple that doubles as a key": b"})q\x00" + b"h\x00\x86q\x00" * 200 + b"Ns",
    "deep lists": b"]" * 30_000 + b"a" * 29_999,
    "dict within itself": b"}q\x00X\x05\x00\x00\x00modelh\x00s",
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_nesting_costs_no_more_than_its_bytes(tmp_path, bomb):
    write(tmp_path, with_pickle(BOMBS[bomb]))
    tracemalloc.start()
    try:
        with pytest.raises(InspectError, match=r"holds no (tensors|state dict)"):
            open_checkpoint(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_items_that_are_used_again_count_as_steps(tmp_path, monkeypatch):
    pairs = [["a", 1]] * 1000
    monkeypatch.setattr(pickles, "STEPS_LIMIT", 10_000)
    with pytest.raises(InspectError, match="10,000 steps"):
        open_checkpoint(write(tmp_path, saved([Calls(OrderedDict, pairs) for _ in range(20)])))


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [
        (zipped, "PICKLE_LIMIT", 50),
        (zipped, "DIRECTORY_LIMIT", 50),
        (legacy, "PICKLE_LIMIT", 70_000),
        (pickles, "STEPS_LIMIT", 50),
        (state_dict, "TENSORS_LIMIT", 2),
    ],
)
def test_each_limit_is_named(tmp_path, monkeypatch, module, limit, value):
    open_checkpoint(write(tmp_path, saved(STATE | {"text": "x" * 80_000}, module is not legacy)))
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(InspectError, match="the limit"):
        open_checkpoint(tmp_path)


@settings(max_examples=150)
@given(is_zipped=st.booleans(), changes=st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), max_size=3))
def test_changed_bytes_give_whole_tensors_or_an_error(tmp_path_factory, is_zipped, changes):
    content = bytearray(saved(STATE, is_zipped))
    for share, value in changes:
        content[int(share * len(content))] = value
    try:
        checkpoint = open_checkpoint(write(tmp_path_factory.mktemp("changed"), content))
        tensors = [tensor for stored in checkpoint.stored for tensor in checkpoint.tensors(stored)]
    except InspectError:
        assert changes
    else:
        assert all(len(checkpoint.read(tensor)) == tensor.nbytes <= len(content) for tensor in tensors)
