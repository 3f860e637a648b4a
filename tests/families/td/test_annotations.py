"""TD rules whose annotations name what is imported only for a type checker."""

import pytest

from ray_experiments import InputError

RULE = """{future_import}
from typing import TYPE_CHECKING, Annotated
from pydantic import Field

if TYPE_CHECKING:
    from numbers import Real
    from numpy.typing import NDArray
    from limits import MAX_ALPHA, UpperBound
    from ray_experiments import Step

def compute_update(step: Step, w: NDArray) -> NDArray:
    return step.td_error(w) * step.x

def Own(step: Step, w: NDArray, *, alpha: {annotation}) -> dict[str, NDArray]:
    return {{"w": w + alpha * step.rho * compute_update(step, w)}}
"""


@pytest.fixture(params=["", "from __future__ import annotations"], ids=["deferred", "strings"])
def run_rule(request, td, tmp_path):
    def run(annotation, alpha):
        path = tmp_path / "rule.py"
        path.write_text(RULE.format(future_import=request.param, annotation=annotation))
        algorithms = {"Own": {"alpha": alpha}, "TD": {"alpha": alpha, "lmbda": 0}}
        return td(algorithms, rules={"Own": str(path)}, rerun=False)

    return run


@pytest.mark.parametrize("annotation", ["Real", "Real | None", "Annotated[Real, Field(le=0.5)]"])
def test_the_rule_scores_like_the_builtin_rule_that_it_restates(run_rule, annotation):
    own_auc, builtin_auc = run_rule(annotation, alpha=0.03).instances["auc"]
    assert own_auc == pytest.approx(builtin_auc, rel=1e-9)


def test_bounds_hold_beside_undefined_names(run_rule):
    with pytest.raises(InputError, match=r"alpha.*0\.5"):
        run_rule("Annotated[Real, Field(le=0.5)]", alpha=0.6)


@pytest.mark.parametrize("bound", ["Field(le=MAX_ALPHA)", "UpperBound(0.5)"])
def test_an_undefined_bound_is_rejected(run_rule, bound):
    with pytest.raises(InputError, match=r"rule\.py.*annotation of alpha.*not defined"):
        run_rule(f"Annotated[float, {bound}]", alpha=0.03)
