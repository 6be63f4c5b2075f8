import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffn_inspect.activations import text as texts
from ffn_inspect.activations.text import read_pieces, windows
from ffn_inspect.errors import InspectError
from fixtures.readers import END, PAD, START, byte_tokenizer

TOKENIZER = byte_tokenizer()


@given(st.text("ab é\n ", max_size=60), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_pieces_make_up_the_text_however_it_was_saved(tmp_path_factory, words, newline, encoding):
    file = tmp_path_factory.getbasetemp() / "pieces.txt"
    file.write_text(words, encoding=encoding, newline=newline)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(texts, "_PIECE", 7)
        assert "".join(read_pieces(file)) == words


def test_pieces_end_between_words(tmp_path):
    file = tmp_path / "long.txt"
    file.write_text("one  seventeen " * 5000)
    pieces = list(read_pieces(file))
    assert len(pieces) > 3
    assert {word for piece in pieces for word in piece.split()} == {"one", "seventeen"}


@pytest.mark.parametrize("words", ["x", "a b ", " "])
def test_memory_does_not_grow_with_the_file(tmp_path, words):
    file = tmp_path / "long.txt"
    file.write_text("start " + words * (8_000_000 // len(words)))
    tracemalloc.start()
    length = sum(map(len, read_pieces(file)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == 8_000_006
    assert peak < 1_000_000


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_refused(tmp_path, encoding):
    file = tmp_path / "other.txt"
    file.write_text("un café", encoding=encoding)
    with pytest.raises(InspectError, match="not UTF-8"):
        list(read_pieces(file))


@given(st.lists(st.text("ab é", max_size=200), max_size=3), st.integers(3, 150), st.none() | st.integers(3, 300))
def test_windows_hold_the_text_in_order_without_padding(pieces, context, most):
    found = list(windows([*pieces, "<pad>"], TOKENIZER, context, most))
    expected = TOKENIZER.encode("".join(pieces), add_special_tokens=False)
    inner = [token for window in found for token in window[1:-1]]
    assert inner == (expected[: len(inner)] if most else expected)
    assert all((w[0], w[-1]) == (START, END) and PAD not in w and 2 < len(w) <= context for w in found)
    assert not most or sum(map(len, found)) <= most
    assert inner == expected or sum(map(len, found)) >= most - 2
