from zoo.data.columns import TO_ANSWER, Columns
from zoo.data.reader import open_rows


def values(data, needs=TO_ANSWER, **layout):
    """Each row as the reader gives it, or its error."""
    return [row.error or row.value for row in open_rows(data, Columns(needs, **layout)).rows]
