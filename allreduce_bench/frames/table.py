"""The DataFrame that users get."""

import pandas as pd

from allreduce_bench.bench.results.csv_file import KINDS


def with_plain_types(frame: pd.DataFrame) -> pd.DataFrame:
    """Give the columns the types that pandas users expect.

    Within arb, text is a category and everything else a float, which saves memory. Here text is
    text, and whole numbers are integers unless one is missing.
    """
    types: dict[str, object] = {}
    for name, column in frame.items():
        kind = KINDS[name]
        if kind is str or column.notna().all():
            types[name] = kind
        elif kind is bool:
            types[name] = "boolean"
    return frame.astype(types)
