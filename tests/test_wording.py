import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffn_inspect.wording import printable, ranges, short_bytes, short_count


@given(st.sets(st.integers(0, 40), min_size=1))
def test_ranges_name_exactly_their_numbers(numbers):
    text = ranges(numbers, most=99)
    if "…" in text:
        first, second, last = map(int, text.replace("…", "").split(","))
        named = set(range(first, last + 1, second - first))
    else:
        runs = [run.split("-") for run in text.split(", ")]
        named = {number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)}
    assert named == numbers


def test_ranges_are_cut_short():
    assert ranges([0, 1, 2, 5, 9, 10, 20], most=2) == "0-2, 5 and 3 more"
    assert ranges(range(1, 48, 2)) == "1, 3, … 47"


@given(st.text())
def test_printable_text_has_no_control_characters(text):
    assert printable(text).isprintable()


@pytest.mark.parametrize(
    ("count", "text"), [(124_439_808, "124.4M"), (2_779_931_837_184, "2.78T"), (999_999_999, "1.00B"), (512, "512")]
)
def test_short_counts(count, text):
    assert short_count(count) == text


def test_short_bytes():
    assert [short_bytes(count) for count in (1, 13_476_835_328)] == ["1 byte", "13.5 GB"]
