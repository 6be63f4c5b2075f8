import json
import shutil

import pytest


@pytest.fixture(scope="session")
def adapter_of(tmp_path_factory):
    """The folder of an adapter that peft wrote for a base. It is shared: use `edited` to change it."""
    pytest.importorskip("peft")
    from fixtures.adapters import write_adapter

    folders = {}

    def folder_of(base, **options):
        key = base, repr(options)
        if key not in folders:
            folders[key] = tmp_path_factory.mktemp("adapter")
            write_adapter(base, folders[key], **options)
        return folders[key]

    return folder_of


@pytest.fixture
def edited(tmp_path_factory):
    """A copy of an adapter with other keys in its config, and `tensors(old)` as its tensors."""
    from safetensors.torch import load_file, save_file

    def copy_of(adapter, tensors=None, **keys):
        folder = shutil.copytree(adapter, tmp_path_factory.mktemp("edited") / "adapter")
        config = folder / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | keys))
        if tensors:
            changed = tensors(load_file(adapter / "adapter_model.safetensors"))
            save_file({name: one.contiguous() for name, one in changed.items()}, folder / "adapter_model.safetensors")
        return folder

    return copy_of
