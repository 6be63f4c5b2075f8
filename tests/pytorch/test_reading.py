"""What torch.save writes is read as torch.load reads it."""

import argparse
import pickle
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import deserialize
from safetensors.torch import save

from ffn_inspect import InspectError
from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.formats.pytorch import gather

OLD_DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64]
OLD_DTYPES += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
NEW_DTYPES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64]
both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zipped", "legacy"])


def as_safetensors(tensor):
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    ((_, entry),) = deserialize(save({"x": copy}))
    return entry["dtype"], tuple(entry["shape"]), bytes(entry["data"])


def assert_holds(path, expected):
    checkpoint = open_checkpoint(path, tolerant=True)
    assert checkpoint.problems == ()
    tensors = [tensor for stored in checkpoint.stored for tensor in checkpoint.tensors(stored)]
    found = {tensor.name: (tensor.dtype, tensor.shape, bytes(checkpoint.read(tensor))) for tensor in tensors}
    assert found == {name: as_safetensors(tensor) for name, tensor in expected.items()}
    return checkpoint


@st.composite
def views(draw, dtypes):
    """Slices and transposes of one storage."""
    dtype = draw(st.sampled_from(dtypes))
    shape = draw(st.lists(st.integers(1, 6), max_size=4))
    content = np.random.default_rng(draw(st.integers(0, 99))).bytes(int(np.prod(shape)) * dtype.itemsize)
    base = torch.frombuffer(bytearray(content), dtype=dtype).reshape(shape)
    found = []
    for _ in range(draw(st.integers(1, 3))):
        cuts = [slice(draw(st.integers(0, length // 2 + 1)), None, draw(st.integers(1, 2))) for length in shape]
        view = base[tuple(cuts)] if draw(st.booleans()) else base
        found.append(view.permute(draw(st.permutations(range(len(shape))))))
    return found


@both_formats
@given(data=st.data(), protocol=st.integers(2, 5), piece=st.sampled_from([8, 64, gather.PIECE]))
def test_any_range_of_any_view_has_torchs_bytes(tmp_path_factory, zipped, data, protocol, piece):
    groups = data.draw(st.lists(views(OLD_DTYPES + NEW_DTYPES if zipped else OLD_DTYPES), min_size=1, max_size=3))
    state = {f"t{group}.{number}": view for group, own in enumerate(groups) for number, view in enumerate(own)}
    path = tmp_path_factory.mktemp("views") / "weights.pt"
    torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    loaded = torch.load(path, weights_only=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gather, "PIECE", piece)
        checkpoint = assert_holds(path, loaded)
        for name, expected in loaded.items():
            tensor, content = checkpoint.tensor(name), as_safetensors(expected)[2]
            start, stop = sorted(data.draw(st.integers(0, len(content))) for _ in range(2))
            assert checkpoint.read(tensor, start, stop) == content[start:stop]
            if expected.ndim and len(expected):
                last = tensor.of_expert(len(expected) - 1, len(expected))
                assert checkpoint.read(last) == as_safetensors(expected[-1])[2]


@both_formats
def test_parameters_attributes_and_a_modules_state_dict(tmp_path, zipped):
    state = torch.nn.BatchNorm1d(3).state_dict(keep_vars=True)
    state["mask"] = torch.tensor([True, False])
    state["position_ids"] = torch.arange(5).expand(1, -1)
    state["weight"].note = state["mask"].note = "an attribute"
    torch.save(state, tmp_path / "MODEL.PTH", _use_new_zipfile_serialization=zipped)
    assert_holds(tmp_path / "MODEL.PTH", state)


@both_formats
@pytest.mark.parametrize("keys", [["state_dict"], ["model"], ["module"], ["model_state_dict"], ["model", "state_dict"]])
def test_a_training_checkpoint_gives_its_state_dict(tmp_path, zipped, keys):
    layer = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(3)).sum().backward()
    optimizer.step()
    saved = layer.state_dict()
    for key in reversed(keys):
        saved = {key: saved}
    saved |= {"optimizer": optimizer.state_dict(), "loss": torch.tensor(0.5), "best": np.float64(1), "seen": {1, 2}}
    saved |= {"args": argparse.Namespace(rate=0.1), "random": np.arange(3), "device": torch.device("cpu")}
    torch.save(saved, tmp_path / "last.pt", _use_new_zipfile_serialization=zipped)
    checkpoint = assert_holds(tmp_path / "last.pt", layer.state_dict())
    assert f"under {'.'.join(keys)} in last.pt" in checkpoint.notes[-1]


def test_entries_that_are_no_tensors_are_named(tmp_path):
    state = {"weight": torch.ones(2)}
    torch.save(state | {"weight_format": "row", "ema": dict(state)}, tmp_path / "weights.pt")
    assert "(weight_format, ema)" in assert_holds(tmp_path / "weights.pt", state).notes[-1]


def test_an_ordered_dict_as_python_2_pickled_it(tmp_path):
    class Old(OrderedDict):
        def __reduce__(self):
            return OrderedDict, ([list(item) for item in self.items()],), {"_metadata": {}}

    state = Old(a=torch.ones(2), b=torch.arange(3))
    torch.save(state, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    assert_holds(tmp_path / "old.bin", state)


@both_formats
def test_a_pickle_longer_than_the_first_read(tmp_path, zipped):
    state = {f"experts.{number}.{'long' * 40}": torch.full((2,), number) for number in range(400)}
    torch.save(state, tmp_path / "many.bin", _use_new_zipfile_serialization=zipped)
    assert len(assert_holds(tmp_path / "many.bin", state).stored) == 1


def test_an_archive_that_another_program_packed_with_64_bit_fields(tmp_path, monkeypatch):
    state = {"a": torch.arange(70.0), "b": torch.arange(6).reshape(2, 3).T}
    torch.save(state, tmp_path / "first.pt")
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 100)
        with zipfile.ZipFile(tmp_path / "first.pt") as first, zipfile.ZipFile(tmp_path / "second.pt", "w") as second:
            second.comment = b"packed again"
            for name in first.namelist():
                with second.open(name, "w", force_zip64=True) as member:
                    member.write(first.read(name))
    assert_holds(tmp_path / "second.pt", torch.load(tmp_path / "second.pt"))


def test_a_checkpoint_with_strides_can_be_copied(tmp_path):
    matrix = torch.arange(6.0).reshape(2, 3).T
    torch.save({"a": matrix}, tmp_path / "weights.pt")
    copy = pickle.loads(pickle.dumps(open_checkpoint(tmp_path / "weights.pt")))
    assert copy.read(copy.tensor("a")) == matrix.numpy().tobytes()


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["pytorch_model.bin", "training_args.bin", "optimizer.pt"], ("pytorch_model.bin",)),
        (["diffusion_pytorch_model.fp16.bin", "diffusion_pytorch_model.bin"], ("diffusion_pytorch_model.bin",)),
        (["pytorch_model.fp16.bin"], ("pytorch_model.fp16.bin",)),
        (["consolidated.pth", "rng_state.pth"], ("consolidated.pth",)),
        (["consolidated.00.pth"], ("consolidated.00.pth",)),
        (["consolidated.00.pth", "consolidated.01.pth"], ()),
        (["mm_projector.bin"], ()),
    ],
)
def test_which_files_of_a_folder_are_the_model(tmp_path, files, chosen):
    (tmp_path / "config.json").write_text("{}")
    for file in files:
        torch.save({"a": torch.ones(2)}, tmp_path / file)
    checkpoint = open_checkpoint(tmp_path, tolerant=True)
    assert (checkpoint.files, checkpoint.problems) == (chosen, ())


def test_one_rank_of_several_is_refused(tmp_path):
    for rank in range(2):
        torch.save({"a": torch.ones(2)}, tmp_path / f"consolidated.0{rank}.pth")
    with pytest.raises(InspectError, match="tensor-parallel rank"):
        open_checkpoint(tmp_path / "consolidated.00.pth")
