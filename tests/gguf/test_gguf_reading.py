"""The header reader against the gguf package, damaged files, and choosing among several models."""

import shutil
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffn_inspect import InspectError, check_model, count_params, inspect_model
from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.checkpoint.matrices import open_weight
from ffn_inspect.formats.gguf import cursor
from ffn_inspect.formats.gguf.header import read_header
from ffn_inspect.formats.gguf.types import TYPES
from ffn_inspect.sources.folder import Folder
from fixtures.gguf import FOLDER, finish, model, rewritten, source
from fixtures.hub_fixture import hub  # noqa: F401

SPLIT = FOLDER / "llama" / "split"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf")


def test_types_are_those_of_the_gguf_package():
    for number, kind in TYPES.items():
        theirs = gguf.GGMLQuantizationType(number)
        assert (kind.name, kind.values, kind.nbytes) == (theirs.name, *gguf.GGML_QUANT_SIZES[theirs])


def test_every_tensor_has_the_place_and_values_that_the_gguf_package_finds():
    checkpoint = open_checkpoint(model("wide"))
    weights = {weight.name: weight for weight in checkpoint.weights}
    theirs = gguf.GGUFReader(model("wide")).tensors
    assert len(weights) == len(theirs)
    assert len({tensor.tensor_type for tensor in theirs}) > 20
    for tensor in theirs:
        ours = checkpoint.tensor(tensor.name)
        assert (ours.dtype, ours.start, ours.nbytes) == (tensor.tensor_type.name, tensor.data_offset, tensor.n_bytes)
        expected = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(ours.shape[0], -1)
        np.testing.assert_array_equal(open_weight(checkpoint, weights[tensor.name]).values(slice(1, 3)), expected[1:3])


VALUES = st.one_of(
    st.integers(-(2**31), 2**31 - 1),
    st.booleans(),
    st.text(min_size=1, max_size=30),
    st.floats(width=32, allow_nan=False),
    st.lists(st.integers(0, 99), min_size=1, max_size=5),
)


@given(
    keys=st.dictionaries(st.text("abc", min_size=1).map("x.{}".format), VALUES, max_size=5),
    tokens=st.lists(st.text(min_size=1, max_size=40), min_size=1, max_size=30),
    shapes=st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4).map(tuple), max_size=4),
    alignment=st.sampled_from([8, 32, 256]),
    window=st.integers(4, 200),
)
def test_any_written_header_reads_back_in_windows_of_any_size(scratch, keys, tokens, shapes, alignment, window):
    writer = gguf.GGUFWriter(scratch / "any.gguf", "x")
    writer.add_custom_alignment(alignment)
    writer.add_token_list(tokens)
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for number, shape in enumerate(shapes):
        writer.add_tensor(f"t{number}", np.full(shape, number + 1, np.float16))
    finish(writer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cursor, "_FIRST_WINDOW", window)
        patch.setattr(cursor, "_LOCAL_WINDOW", window)
        header = read_header(Folder(scratch), "any.gguf")
    for key, value in keys.items():
        found = header.metadata[key]
        assert (np.float32(found) if isinstance(value, float) else found) == value
    content = (scratch / "any.gguf").read_bytes()
    assert [tensor.shape for tensor in header.file.tensors] == shapes
    for number, tensor in enumerate(header.file.tensors):
        assert set(np.frombuffer(content[tensor.start : tensor.stop], np.float16)) == {number + 1}


@given(changes=st.lists(st.tuples(st.integers(0, 3500), st.integers(0, 255)), min_size=1, max_size=3))
def test_any_damage_gives_an_answer_or_one_error(scratch, changes):
    content = bytearray(model("deepseek_v3").read_bytes())
    for at, byte in changes:
        content[at] = byte
    (scratch / "damaged.gguf").write_bytes(content)
    for command in (count_params, check_model):
        try:
            assert command(scratch / "damaged.gguf")
        except InspectError as error:
            assert error.message


@given(length=st.integers(0, model("llama").stat().st_size - 32))
def test_a_file_cut_anywhere_is_truncated(scratch, length):
    (scratch / "cut.gguf").write_bytes(model("llama").read_bytes()[:length])
    assert [finding.code for finding in check_model(scratch / "cut.gguf").findings] == ["FFN102"]


def text(content):
    return struct.pack("<Q", len(content)) + content


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def entry(name=b"t", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"<!doctype html>", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (header(version=1), "version 1"),
        (header(version=3 << 24), "big-endian"),
        (header(tensors=2**60), "the limit is 50,000"),
        (header(keys=2**60), "the limit is 10,000"),
        (header(keys=1) + struct.pack("<Q", 2**60), "metadata key of"),
        (header(keys=1) + text(b"a.b") + struct.pack("<IQ", 8, 2**62), "ends within its header"),
        (header(keys=1) + text(b"a.b") + struct.pack("<IIQ", 9, 8, 2**62), "ends within its header"),
        (header(keys=1) + text(b"a.b") + struct.pack("<IIQ", 9, 9, 1), "the type 9"),
        (header(keys=2) + 2 * (text(b"a.b") + struct.pack("<II", 4, 1)), "twice"),
        (header(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "power of two"),
        (header(keys=1) + text(b"general.type") + struct.pack("<I", 8) + text(b"adapter"), "is an adapter"),
        (header(1) + entry(shape=(1,) * 5), "5 axes"),
        (header(1) + entry(shape=(2**63,)), "impossible shape"),
        (header(1) + entry(shape=(33,), kind=8), "blocks of 32"),
        (header(2) + entry() + entry(b"u"), "where 128 is next"),
        (header(2) + entry() + entry(offset=128), "two tensors called t"),
        (header(1) + entry(shape=(2**29, 2**29)), "truncated"),
    ],
)
def test_bad_file_gets_one_clear_error(tmp_path, content, words):
    (tmp_path / "bad.gguf").write_bytes(content + bytes(64))
    with pytest.raises(InspectError, match=words):
        inspect_model(tmp_path / "bad.gguf")


def test_header_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.gguf").open("wb") as file:
        file.write(header(keys=1) + text(b"a.b") + struct.pack("<IIQ", 9, 8, 2**25))
        file.truncate(2**29)
    with pytest.raises(InspectError, match="the limit is 100"):
        inspect_model(tmp_path / "huge.gguf")


def test_unknown_type_is_no_fault(cli, tmp_path):
    content, name = model("llama").read_bytes(), b"blk.0.ffn_up.weight"
    known, unknown = (text(name) + struct.pack("<IQQI", 2, 16, 24, kind) for kind in (0, 99))
    (tmp_path / "new.gguf").write_bytes(content.replace(known, unknown))
    assert "ggml type 99" in cli("show", tmp_path / "new.gguf").out
    assert cli("diff", source("llama"), tmp_path / "new.gguf").code == 2
    assert cli("check", "--weights", tmp_path / "new.gguf").code == 2


@pytest.mark.parametrize("given", [SPLIT, *sorted(SPLIT.glob("*"))], ids=lambda path: path.name)
def test_any_part_stands_for_the_whole(cli, given):
    assert "all FFN values are identical" in cli("diff", model("llama"), given).out
    assert count_params(given).total == count_params(model("llama")).total


@pytest.mark.parametrize("lost", range(3))
def test_missing_part(tmp_path, lost):
    parts = sorted(shutil.copytree(SPLIT, tmp_path / "split").iterdir())
    parts[lost].unlink()
    findings = check_model(tmp_path / "split").findings
    assert [(finding.code, finding.file) for finding in findings] == [("FFN101", parts[lost].name)]


def test_renamed_and_misplaced_parts(tmp_path):
    first, second, third = sorted(shutil.copytree(SPLIT, tmp_path / "split").iterdir())
    shutil.copy(first, tmp_path / "alone.gguf")
    assert [finding.code for finding in check_model(tmp_path / "alone.gguf").findings] == ["FFN101"]
    shutil.copy(second, third)
    assert [finding.code for finding in check_model(first).findings] == ["FFN104"]


def test_safetensors_win_and_several_are_listed(tmp_path):
    folder = shutil.copytree(source("llama"), tmp_path / "both")
    for name in ("a-Q8_0", "mmproj-F16"):
        shutil.copy(model("llama"), folder / f"{name}.gguf")
    assert open_checkpoint(folder).files == ("model.safetensors",)
    (folder / "model.safetensors").unlink()
    assert open_checkpoint(folder).files == ("a-Q8_0.gguf",)
    assert open_checkpoint(folder / "config.json").files == ()
    shutil.copy(model("llama"), folder / "a-Q4_0.gguf")
    with pytest.raises(InspectError, match="has 2 GGUF models") as refusal:
        open_checkpoint(folder)
    assert refusal.value.hint.endswith("a-Q4_0.gguf, a-Q8_0.gguf")


@pytest.mark.parametrize("other", ["._a-Q8_0-imatrix", "mmproj-F16", "imatrix", "a-imatrix", "imatrix-a"])
def test_what_is_no_model_hides_neither_a_model_nor_a_config(tmp_path, other):
    shutil.copy(source("llama") / "config.json", tmp_path)
    (tmp_path / f"{other}.gguf").write_bytes(bytes(64))
    assert open_checkpoint(tmp_path).files == ()
    shutil.copy(model("llama"), tmp_path / "a-Q8_0-imatrix.gguf")
    assert open_checkpoint(tmp_path).files == ("a-Q8_0-imatrix.gguf",)


def test_hub_tags(hub, tmp_path):  # noqa: F811
    shutil.copy(model("wide"), tmp_path / "tiny-Q4_K_M.gguf")
    shutil.copy(model("qwen2"), tmp_path / "tiny-UD-Q4_K_XL.gguf")
    shutil.copy(model("gemma2"), tmp_path / "tiny.bf16.gguf")
    (tmp_path / "F16").mkdir()
    for part in SPLIT.iterdir():
        shutil.copy(part, tmp_path / "F16" / part.name.replace("model", "tiny-F16"))
    hub.add("org/tiny", tmp_path)
    with pytest.raises(InspectError, match="has 4 GGUF models") as refusal:
        inspect_model("org/tiny")
    assert refusal.value.hint.endswith("org/tiny:BF16, from BF16, F16, Q4_K_M, UD-Q4_K_XL")
    assert open_checkpoint("org/tiny:q4_k_m").files == ("tiny-Q4_K_M.gguf",)
    assert open_checkpoint("org/tiny@main:Q4_K_XL").files == ("tiny-UD-Q4_K_XL.gguf",)
    assert open_checkpoint("hf://org/tiny/tiny.bf16.gguf").files == ("tiny.bf16.gguf",)
    assert len(open_checkpoint("org/tiny:F16").files) == 3
    with pytest.raises(InspectError, match="no GGUF file for Q4_K"):
        inspect_model("org/tiny:Q4_K")


def test_hub_sends_only_the_header_and_only_once(cli, hub, tmp_path):  # noqa: F811
    large = np.zeros(2**21, np.float32), gguf.GGMLQuantizationType.F32
    rewritten("llama", tmp_path / "tiny-F32.gguf", edit=lambda tensors: tensors.update({"large": large}))
    hub.add("org/tiny", tmp_path)
    assert cli("show", "org/tiny").code == 0
    sent = hub.bytes_sent("tiny-F32.gguf")
    assert 0 < sent <= 2**18
    assert cli("show", "org/tiny").code == 0
    assert hub.bytes_sent("tiny-F32.gguf") == sent
    assert cli("diff", source("llama"), "org/tiny:F32").code == 0
    assert hub.bytes_sent("tiny-F32.gguf") < 2**19


def test_show_imports_neither_gguf_nor_numpy():
    code = "import sys; from ffn_inspect.cli.app import main; main(sys.argv[1:]); assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "show", model("wide")], check=True, capture_output=True)
