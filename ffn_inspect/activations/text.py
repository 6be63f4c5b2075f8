"""From a text file to windows of tokens, in constant memory and without padding."""

import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ffn_inspect.errors import InspectError

SAMPLE = Path(__file__).with_name("sample.txt")
_PIECE = 16_384  # characters


def read_pieces(path: Path) -> Iterator[str]:
    """The text in pieces that end before a space, where tokenizers begin a new word anyway."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            rest = ""
            while piece := file.read(_PIECE):
                if "\0" in piece:
                    raise UnicodeError
                text = rest + piece
                cut = len(text[: max(text.rfind(" "), 0)].rstrip()) if len(piece) == _PIECE else 0
                cut = cut if len(text) - cut < _PIECE else 0
                yield text[: cut or None]
                rest = text[cut:] if cut else ""
            yield rest
    except UnicodeError as error:
        raise InspectError(f"{path} is not UTF-8 text", "save it as UTF-8") from error
    except OSError as error:
        raise InspectError(f"cannot read {path}: {error.strerror or error}") from error


def windows(pieces: Iterable[str], tokenizer: Any, context: int, most: int | None) -> Iterator[list[int]]:
    """Runs of at most `context` tokens, each within the special tokens that the model expects; `most` in all."""
    before, after = special_tokens(tokenizer)
    special, left = len(before) + len(after), most or sys.maxsize
    if min(context, left) <= special:
        raise InspectError(f"{min(context, left)} tokens leave no room for text beside this model's special tokens")
    pad = tokenizer.pad_token_id
    padding = None if pad in (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id) else pad
    stream = (t for piece in pieces for t in tokenizer.encode(piece, add_special_tokens=False) if t != padding)
    while (room := min(context, left) - special) > 0 and (run := list(islice(stream, room))):
        left -= len(run) + special
        yield [*before, *run, *after]


def special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, mask = encoded["input_ids"], encoded["special_tokens_mask"]
    words = [at for at, is_special in enumerate(mask) if not is_special] or [len(ids)]
    return ids[: words[0]], ids[words[-1] + 1 :]
