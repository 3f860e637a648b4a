"""The index of scores gives what a plain loop over the stored rows does."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments.storage import parts
from ray_experiments.storage.parts import ScoreIndex

# An instance, whether the runs are fresh, the first run, and how many there are.
RUN_RANGES = st.tuples(st.integers(-2, 2), st.booleans(), st.integers(0, 5), st.integers(1, 4))


def compute_score(instance, fresh, run):
    return 100.0 * instance + 10 * fresh + run


@given(st.lists(RUN_RANGES), st.lists(st.integers(-3, 3)), st.integers(0, 7), st.booleans())
def test_any_run_ranges_give_their_runs(run_ranges, keys, runs, fresh):
    stored, expected = [], np.full((2, len(keys), runs), np.nan)
    for instance, is_fresh, first, count in run_ranges:
        auc = [compute_score(instance, is_fresh, run) for run in range(first, first + count)]
        names = zip(parts.RUN_RANGE_NAMES, (instance, is_fresh, first, count), strict=True)
        stored.append(dict(names) | {"auc": auc, "final": [-value for value in auc]})
        for row, key in enumerate(keys):
            for run in range(first, min(first + count, runs)):
                if (key, fresh) == (instance, is_fresh):
                    expected[:, row, run] = (
                        compute_score(key, fresh, run),
                        -compute_score(key, fresh, run),
                    )
    index = ScoreIndex(pa.Table.from_pylist(stored, parts.SCORE_SCHEMA))
    np.testing.assert_array_equal(index.get_scores(keys, runs, fresh), expected)
