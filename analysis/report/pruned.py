"""The table of the instances that early stopping pruned."""

from ray_experiments.analysis.formatting import format_number
from ray_experiments.analysis.report.tables import MAX_INSTANCES, Table
from ray_experiments.analysis.statistics.summary import Summary

MEANING = (
    "stopped early, at the first step that it logged from a rung on. Its score covers only the "
    "steps so far, and compares only with those of the instances pruned at the same step"
)


def build_pruned_tables(summary: Summary) -> list[Table]:
    """Return the table of the pruned instances that got furthest, if any were pruned."""
    if summary.pruned.empty:
        return []
    heading, records = f"{summary.score} so far", summary.pruned.to_dict("records")
    rows = [
        {
            "algorithm": row["algorithm"],
            "instance": summary.format_label(row),
            "pruned at step": f"{row['pruned_step']:,.0f}",
            heading: format_number(row[f"pruned_{summary.score}"]),
        }
        for row in records[:MAX_INSTANCES]
    ]
    caption = "The pruned instances"
    if len(rows) < len(records):
        caption = f"The best {len(rows)} of {len(records):,} pruned instances"
    columns = ["algorithm", *summary.parameters, "pruned_step", "pruned_auc", "pruned_final"]
    exact_values = [{name: row[name] for name in columns} for row in records[:MAX_INSTANCES]]
    return [Table(caption, rows, {"pruned": MEANING}, exact_values)]
