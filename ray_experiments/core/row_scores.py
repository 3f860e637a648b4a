"""The scores of a series whose values all have the same weight."""

import math
from typing import Any

import numpy as np


@np.errstate(all="ignore")
def compute_row_scores(values: np.ndarray) -> tuple[Any, Any]:
    """Return the mean of `values`, and that of their last tenth, rounded up. NaN if empty.

    If `values` has a row for each of several runs, the results are arrays.
    """
    values = np.ascontiguousarray(values)  # The order of summation depends on the memory layout.
    last_tenth = values[..., -math.ceil(values.shape[-1] / 10) :]
    auc, final = (part.sum(axis=-1) / part.shape[-1] for part in (values, last_tenth))
    return (auc, final) if values.ndim > 1 else (float(auc), float(final))
