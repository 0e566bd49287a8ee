"""This module converts arb's internal DataFrames to the column types that users get."""

import pandas as pd

from allreduce_bench.bench.results.csv_file import KINDS


def with_plain_types(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame with the column types that pandas users expect.

    Inside arb, text columns are categorical and all others are floats, which saves memory. In the
    result, text columns hold strings, and a column of whole numbers holds integers unless a value
    is missing.
    """
    types: dict[str, object] = {}
    for name, column in frame.items():
        kind = KINDS[name]
        if kind is str or column.notna().all():
            types[name] = kind
        elif kind is bool:
            types[name] = "boolean"
    return frame.astype(types)
