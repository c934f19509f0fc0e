import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mezzo import MezzoError
from mezzo.tools.memory.sizes import LARGEST, format_size, parse_size

UNITS = {"": 1, "B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "Mi": 2**20, "M": 2**20, "GiB": 2**30}
SPACES = st.sampled_from(["", " ", "  ", "\t"])


@given(st.integers(100, 10**6), st.sampled_from(list(UNITS)), st.sampled_from([str, str.lower, str.upper]), SPACES)
def test_any_spelling_gives_the_exact_bytes(hundredths, unit, case, space):
    text = f"{space}{hundredths // 100}.{hundredths % 100:02}{space}{case(unit)}{space}"
    assert parse_size(text) == hundredths * UNITS[unit] // 100


@given(st.integers(1, LARGEST))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


@given(st.text("0123456789.,-+e kmgtibGB٣") | st.floats() | st.integers())
def test_anything_is_a_size_in_range_or_is_refused(size):
    with contextlib.suppress(MezzoError):
        assert 1 <= parse_size(size) <= LARGEST


@pytest.mark.parametrize(
    "size", ["", "GiB", "0G", "-1G", "1,5G", "24 gigs", "24iB", "1e3", "17TiB", "9" * 5000, 10**400, math.nan, True]
)
def test_bad_sizes_get_an_example(size):
    with pytest.raises(MezzoError, match="such as 24GiB"):
        parse_size(size)
