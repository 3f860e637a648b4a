"""Writes tables as CSV."""

from collections.abc import Iterable
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.csv

FORMULA_START = r"^([-=+@\t\r])"
NEEDS_QUOTES = r'[,"\r\n]'
NEGATIVE_NUMBER = r"-[\d.]+(e[-+]?\d+)?"


def write_csv(tables: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    """Write tables that have the same columns under one header.

    Floats are written in full. Text that a spreadsheet would take for a formula gets a leading '.
    """
    for index, table in enumerate(tables):
        table = table.copy(deep=False)
        needs_quotes = False
        for name in table.select_dtypes(["str", "object"]):
            table[name] = _escape_formulas(table[name].astype("str"))
            needs_quotes |= table[name].str.contains(NEEDS_QUOTES).any()
        table.columns = _escape_formulas(table.columns.to_series().astype("str"))
        # Arrow quotes all text or none, so it is asked to only where some text needs it.
        options = pyarrow.csv.WriteOptions(
            include_header=index == 0,
            quoting_style="needed" if needs_quotes else "none",
            quoting_header="needed" if table.columns.str.contains(NEEDS_QUOTES).any() else "none",
        )
        pyarrow.csv.write_csv(pa.Table.from_pandas(table, preserve_index=False), file, options)


def _escape_formulas(texts: pd.Series) -> pd.Series:
    is_number = texts.str.fullmatch(NEGATIVE_NUMBER)  # A parameter may mix numbers with text.
    return texts.where(is_number, texts.str.replace(FORMULA_START, r"'\1", regex=True))
