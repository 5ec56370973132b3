import numpy as np
import pytest

from zoo.inputs.cells import from_cell

pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")

PATHS = ["a.png", None, "b.png"]


@pytest.mark.parametrize(
    "column",
    [
        np.array(PATHS, object),
        ["a.png", float("nan"), "b.png"],
        pd.Series(PATHS, index=[7, 5, 6]),
        pd.Series(PATHS, dtype="string"),
        pd.Series(PATHS, dtype="category"),
        pd.Series(PATHS).values,
        pa.array(PATHS),
        pa.chunked_array([PATHS[:1], PATHS[1:]]),
        pa.scalar(PATHS),
    ],
    ids=lambda column: type(column).__name__,
)
def test_a_column_becomes_a_list_with_none_in_its_gaps(column):
    found = from_cell(column)
    assert type(found) is list and found == PATHS


def test_gaps_become_none_and_the_rest_stays():
    assert [from_cell(gap) for gap in (np.nan, np.float32("nan"), pd.NA, pd.NaT, pa.scalar(None))] == [None] * 5
    assert from_cell(np.array([["a", "b"]])) == [["a", "b"]]
    for value in (np.zeros((2, 2, 3)), np.zeros((2, 2)), "nan", b"png", memoryview(b"png"), ("a",), {"a": 1}, 0):
        assert from_cell(value) is value
