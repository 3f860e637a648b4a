"""The DataFrame of `results.best`, which is printed with its scores however narrow the terminal."""

import pandas as pd


class BestTable(pd.DataFrame):
    """A DataFrame whose text leaves out `secondary_columns`. What is derived from it is plain.

    pandas would omit the middle columns of a wide table, and those are the scores.
    """

    _metadata = ["secondary_columns"]  # noqa: RUF012 - pandas defines it
    secondary_columns: tuple[str, ...] = ()

    def __repr__(self) -> str:
        if self.empty:
            return super().__repr__()
        table = self.drop(columns=list(self.secondary_columns), errors="ignore")
        omitted_count = len(self.columns) - len(table.columns)
        text = table.to_string(index=False, max_rows=pd.get_option("display.max_rows"))
        return (
            f"{text}\n\n[{omitted_count} more columns are in .columns]" if omitted_count else text
        )
