"""The formats that are read, and the model that a location holds in one of them."""

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.documents import find_config, read_config
from ffn_inspect.formats.interface import Format, StoredModel
from ffn_inspect.formats.other_files import nothing_to_read
from ffn_inspect.formats.problems import Problem
from ffn_inspect.formats.pytorch import model as pytorch
from ffn_inspect.formats.safetensors import model as safetensors
from ffn_inspect.progress import Progress
from ffn_inspect.sources.locate import Location


def _find_gguf(location: Location, thorough: bool, progress: Progress) -> StoredModel | None:
    from ffn_inspect.formats.gguf.model import find_model  # so that safetensors do not wait for it

    return find_model(location, thorough, progress)


FORMATS: tuple[Format, ...] = (safetensors.find_model, pytorch.find_model, _find_gguf)  # in order of preference


def read_model(location: Location, thorough: bool, progress: Progress) -> StoredModel:
    """The model in the first format that has it, or else its config alone."""
    for find_model in (_find_gguf,) if location.tag else FORMATS:
        model = find_model(location, thorough, progress)
        if model:
            return model
    if location.file and not location.file.lower().endswith(".json"):
        raise InspectError(
            f"{location.name} is not a .safetensors, .bin, .pt, .pth, .gguf or .json file",
            "give its folder, for what the config there can tell",
        )
    config_file = find_config(location)
    if not config_file:
        raise nothing_to_read(location.source, location.name)
    problems: list[Problem] = []
    config = read_config(location.source, config_file, problems)
    return StoredModel(config=config, config_file=config_file, problems=problems)
