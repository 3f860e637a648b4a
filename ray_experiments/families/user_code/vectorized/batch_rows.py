"""The rows that a vectorized function logs for all of its runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ray_experiments.errors import InputError
from ray_experiments.families.user_code.rows import MAX_METRICS, STEP, RowValues, check_step_order

MAX_BATCH_VALUES = 250_000_000


class BatchRows:
    """A growing list of rows, in which each metric has one value for each run.

    Args:
        run_count: The number of runs to keep.
        padded_count: The length of the function's arrays. Elements past `run_count` are discarded.

    Attributes:
        count: The number of rows.
        last: The first run's last row.
        score_steps: Each run's highest step with a score, or NaN if it has none.
    """

    def __init__(self, score: str, run_count: int, padded_count: int) -> None:
        self._score, self._run_count, self._padded_count = score, run_count, padded_count
        self.count = self._value_count = 0
        self.last: dict[str, float] = {}
        self.score_steps = np.full(run_count, np.nan)
        self._indices: dict[str, int] = {}
        self._blocks: list[tuple[int, int, np.ndarray]] = []  # first row, metric index, values

    def add(self, metrics: Mapping[Any, Any]) -> None:
        """Add one row of (runs,) arrays, or several of (runs, rows). Non-numbers are skipped.

        Among several rows, a (runs,) array belongs to the last. A scalar other than the score, and
        a (rows,) array of steps, apply to all runs.

        Raises:
            InputError: An array has another shape, or a step is negative or not finite.
        """
        arrays = dict(self._iterate_arrays(metrics, ""))
        row_counts = {name: x.shape[1] for name, x in arrays.items() if x.ndim == 2}
        if len(set(row_counts.values())) > 1:
            raise InputError(f"the metrics differ in their numbers of rows: {row_counts}")
        row_count = max(row_counts.values(), default=1)
        if row_counts and STEP in arrays and arrays[STEP].ndim < 2:
            if arrays[STEP].size != row_count:
                raise InputError(
                    f"`step` has the shape {arrays[STEP].shape}, but the metrics have {row_count} "
                    f"rows. It should be ({row_count},) or ({self._padded_count}, {row_count})"
                )
            arrays[STEP] = np.broadcast_to(arrays[STEP], (self._padded_count, row_count))
        blocks = {name: self._to_block(name, array) for name, array in arrays.items()}
        if not blocks or not row_count:
            return
        if STEP in blocks:
            if not (is_valid := (blocks[STEP] >= 0) & np.isfinite(blocks[STEP])).all():
                raise InputError(f"`step` should be 0 or more, not {blocks[STEP][~is_valid][0]}")
            if self._score in blocks:
                self.score_steps = np.fmax(self.score_steps, blocks[STEP].max(axis=1))
        self.count += row_count
        for name, block in blocks.items():
            index = self._indices.setdefault(name, len(self._indices))
            self._blocks.append((self.count - block.shape[1], index, block))
            self._value_count += block.size
        self.last = {name: float(block[0, -1]) for name, block in blocks.items()}
        if len(self._indices) > MAX_METRICS or self._value_count > MAX_BATCH_VALUES:
            raise InputError(
                f"the batch has logged more than the limit of {MAX_METRICS:,} metrics or "
                f"{MAX_BATCH_VALUES:,} numbers. Log less often, or lower `batch_size`"
            )

    def group_runs(self) -> Iterator[tuple[np.ndarray, RowValues]]:
        """Yield the indices and the stacked values of each group of runs that are scored alike.

        A group's runs have the same steps. For each metric, they have the same number of leading
        NaNs, and all or none of them diverge.
        """
        if not self.count:
            raise InputError(f"the function logged no rows, so it has no score {self._score!r}")
        rows = np.concatenate([start + np.arange(x.shape[1]) for start, _, x in self._blocks])
        metrics = np.concatenate([np.full(x.shape[1], index) for _, index, x in self._blocks])
        numbers = np.concatenate([block for _, _, block in self._blocks], axis=1)
        signatures, steps = [], np.full(self.count, np.nan)
        for name, index in self._indices.items():
            values = numbers[:, metrics == index]
            if name == STEP:
                signatures.append(values)
            else:
                start = np.isnan(values).argmin(axis=1)
                signatures += [start, (~np.isfinite(values)).sum(axis=1) > start]
        groups = defaultdict(list)
        for run, signature in enumerate(np.column_stack(signatures)):
            groups[signature.tobytes()].append(run)

        order = np.argsort(rows, kind="stable")
        is_step = metrics == self._indices.get(STEP)
        score_rows = rows[metrics == self._indices.get(self._score)]
        layout = list(self._indices), rows[order], metrics[order]
        for runs in groups.values():
            steps[rows[is_step]] = numbers[runs[0], is_step]
            check_step_order(steps[score_rows][~np.isnan(steps[score_rows])], self._score)
            yield np.array(runs), RowValues(*layout, numbers[runs].take(order, axis=1))

    def _iterate_arrays(
        self, metrics: Mapping[Any, Any], prefix: str
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield a copy of each numeric value. `{a: {b: x}}` gives `a/b`."""
        for key, value in metrics.items():
            name = f"{prefix}{key}"
            if isinstance(value, Mapping):
                yield from self._iterate_arrays(value, f"{name}/")
            elif value is not None:
                try:
                    if hasattr(value, "detach"):  # A torch tensor may be on a GPU.
                        value = value.detach().cpu().double().numpy()
                    array = np.asarray(value)
                    if array.dtype.kind in "USc":
                        raise TypeError
                    array = array.astype(float)
                except TypeError, ValueError:
                    if name in (self._score, STEP):
                        raise InputError(
                            f"{name!r} should be an array of numbers, not {value!r:.80}"
                        ) from None
                else:
                    yield name, array

    def _to_block(self, name: str, array: np.ndarray) -> np.ndarray:
        """Return the kept runs' values as (runs, rows)."""
        count = self._padded_count
        if array.ndim == 0 and name != self._score:
            return np.broadcast_to(array, (self._run_count, 1))
        if array.ndim not in (1, 2) or len(array) != count:
            advice = ". Transpose it" if array.ndim == 2 and array.shape[1] == count else ""
            raise InputError(
                f"{name!r} has the shape {array.shape}, but run.seeds has {count} elements. It "
                f"should be ({count},) for one row, or ({count}, rows) for several{advice}"
            )
        return array[: self._run_count] if array.ndim == 2 else array[: self._run_count, np.newaxis]
