"""Tracing users' rules: unsupported and impure rules are rejected, and pure ones accepted."""

import dataclasses
import functools
import logging
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_experiments import InputError
from ray_experiments.algos.td.program import Program
from ray_experiments.algos.td.purity import trace_pure_rule
from ray_experiments.algos.td.rules import RULES, TD
from ray_experiments.algos.td.tracing import trace_rule

IMPORTS = "import collections, datetime, itertools, math, random, time; import numpy as np"
UPDATE = 'return {"w": w + alpha * step.td_error(w) * step.x}'


def compile_rule(body, before="", signature="step, w, *, alpha"):
    """Compile a rule in "rule.py" whose `def` is on line 3, if `before` is one line."""
    lines = textwrap.indent(f"{body}\n{UPDATE}", "    ")
    defined = {"__name__": "rule_module"}
    exec(
        compile(f"{IMPORTS}\n{before}\ndef rule({signature}):\n{lines}", "rule.py", "exec"), defined
    )
    return defined["rule"]


DELAYED_EFFECT = (
    "alpha = alpha / 2 if {} > 5000 else alpha"  # It would change nothing in a short trial.
)
IMPURE = {
    "buffer": ("seen.append(step.x); w = w + 0 * seen[0]", "seen = collections.deque(maxlen=4)"),
    "last value": ("w = w + 0 * memory.setdefault('x', step.x)", "memory = {}"),
    "global counter": ("global t; t += 1; alpha = alpha / t", "t = 0"),
    "late counter": ("global t; t += 1; " + DELAYED_EFFECT.format("t"), "t = 0"),
    "itertools": (DELAYED_EFFECT.format("next(clock)"), "clock = itertools.count()"),
    "generator": (DELAYED_EFFECT.format("next(clock)"), "clock = (t for t in range(10**9))"),
    "attribute": ("rule.t = getattr(rule, 't', 0) + 1; " + DELAYED_EFFECT.format("rule.t"), ""),
    "class": ("Box.t += 1; " + DELAYED_EFFECT.format("Box.t"), "class Box: t = 0"),
    "object": ("box.t += 1; " + DELAYED_EFFECT.format("box.t"), "class Box: t = 0\nbox = Box()"),
    "array": ("t[0] += 1; " + DELAYED_EFFECT.format("t[0]"), "t = np.zeros(1)"),
    "helper's default": (
        DELAYED_EFFECT.format("tick()"),
        "def tick(t=[]): t.append(1); return len(t)",
    ),
    "closure": (
        DELAYED_EFFECT.format("tick()"),
        "def make(t=0):\n def tick():\n  nonlocal t; t += 1; return t\n return tick\ntick = make()",
    ),
    "noise": ("w = w + np.random.normal()", ""),
    "rare in NumPy": (DELAYED_EFFECT.format("5000.001 * np.random.random()"), ""),
    "rare in Python": (DELAYED_EFFECT.format("5000.001 * random.random()"), ""),
    "own generator": (DELAYED_EFFECT.format("rng.random()"), "rng = np.random.default_rng(0)"),
    "new generator": (DELAYED_EFFECT.format("np.random.default_rng().random()"), ""),
    "clock": (DELAYED_EFFECT.format("time.time() - began"), "began = time.time()"),
    "date": (DELAYED_EFFECT.format("datetime.datetime.now().year"), ""),
    "types": ("alpha = alpha * (2 if isinstance(w, np.ndarray) else 1)", ""),
    "caught": ("try:\n    alpha = min(alpha, 0.2)\nexcept Exception:\n    pass", ""),
    "added comparisons": ("alpha = alpha * ((step.pi > 0) + (step.mu > 0))", ""),
}


@pytest.mark.parametrize("name", IMPURE)
def test_a_rule_that_its_trace_would_misrepresent_is_rejected(name):
    with pytest.raises(InputError, match=r"rule.py, line \d+: .*State belongs in the rule's arg"):
        trace_pure_rule(compile_rule(*IMPURE[name]))


def test_a_rule_with_memory_exits_2_and_stores_nothing(rlsweep, tmp_path):
    (tmp_path / "delayed.py").write_text(
        "waiting = []\n"
        "def Delayed(step, w, *, alpha):\n"
        "    waiting.append(step.td_error(w) * step.x)\n"
        "    return {'w': w + alpha * waiting[-3:][0]}\n"
    )
    study = "{task: collision, rules: {Delayed: delayed.py}, algorithms: [Delayed]}"
    (tmp_path / "study.yaml").write_text(study)
    result = rlsweep("run", "study.yaml")
    assert result.status == 2
    assert (
        "delayed.py, line 4" in result.err and "State belongs in the rule's arguments" in result.err
    )
    assert not (tmp_path / "results").exists()


@dataclasses.dataclass
class Settings:
    scale: float = 0.5


SETTINGS, TABLE = Settings(), {}


@functools.cache
def get_cached_constant():
    return 0.25


def update_with_harmless_side_effects(step, w, z, *, alpha, lmbda):
    import fractions

    print("δ is", step.td_error(w))
    logging.getLogger(__name__).warning("a step")
    constant = TABLE.setdefault("third", float(fractions.Fraction(1, 3)))
    constant *= SETTINGS.scale * get_cached_constant() * np.random.default_rng(0).random()
    x, same_w = step.x, w
    x *= 2
    w *= 1 - constant
    for _ in range(3):
        z = z + 0.1 * x
    return TD(step, same_w, z, alpha=alpha, lmbda=lmbda)


def test_a_pure_rule_may_print_log_cache_and_edit_its_arguments(capsys):
    program = trace_pure_rule(update_with_harmless_side_effects)
    assert capsys.readouterr().out == "δ is <scalar>\n"
    assert program == trace_rule(update_with_harmless_side_effects)


def test_an_expression_that_only_numpy_rejects_is_accepted():
    rule = compile_rule("alpha = alpha * ((step.reward > 0) - (step.reward < 0))")
    assert trace_pure_rule(rule) == trace_rule(rule)


@pytest.mark.parametrize("name", RULES)
def test_built_in_rules_are_pure_and_document_their_equations(name):
    program = trace_pure_rule(RULES[name])
    assert Program.from_json(program.to_json()) == program
    assert "←" in RULES[name].__doc__


EXPRESSIONS = st.recursive(
    st.sampled_from(["w", "step.x", "step.rho", "step.gamma", "alpha", "(w @ step.next_x)"]),
    lambda inner: (
        st.builds(
            str.format,
            st.sampled_from(["({} + {})", "({} / {})", "np.maximum({}, {})", "(1.0 * ({} <= {}))"]),
            inner,
            inner,
        )
        | st.builds(
            "np.{}({})".format,
            st.sampled_from(["sign", "tanh", "sqrt", "log", "max", "sum", "linalg.norm"]),
            inner,
        )
    ),
)


@given(expression=EXPRESSIONS)
def test_no_pure_expression_is_reported_as_impure(expression):
    rule = compile_rule(f"w = w + {expression}")
    assert trace_pure_rule(rule) == trace_rule(rule)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if step.rho > 1: w = 0 * w", "np.where"),
        ("alpha = max(alpha, 0.1)", "np.maximum"),
        ("alpha = max(w)", "np.max"),
        ("w = np.sin(w)", "sin is not supported"),
        ("w = w[0] * w", "cannot index"),
        ("w = w + step.rewrad", "rewrad"),
        ("A = np.outer(w, step.x)", "cannot make or keep a matrix"),
        ("A = w[:, None] * step.x", "cannot make or keep a matrix"),
        ("w = np.eye(6) @ w", "cannot make or keep a matrix"),
        ("w = np.roll(w, 1)", "buffer of earlier steps"),
        ("both = np.stack([w, step.x], axis=1)", "buffer of earlier steps"),
        ("for _ in range(alpha): pass", r"as range\(n\) does"),
        ("for _ in range(int(alpha)): pass", r"as range\(n\) does"),
        ("alpha = math.sqrt(alpha)", "np.sqrt"),
        ("z = np.zeros(len(w))", "length or shape"),
        ("z = np.zeros(w.shape)", "length or shape"),
        ("w = w * np.ones(6)", "array of its own"),
        ("size = np.linalg.norm(w, 3)", "norm is not supported here"),
        ("alpha = alpha @ w", "needs two vectors"),
    ],
)
def test_an_unsupported_operation_is_rejected_at_its_line(body, message):
    with pytest.raises(InputError, match=f"rule.py, line 4: .*{message}"):
        trace_rule(compile_rule(body))


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("step, weights", "", r"must begin with \(step, w"),
        ("step, w, z, *, alpha", "", "does not return 'z'"),
        ("step, w, F", "return {'w': w, 'F': step.rho}", "F=0.0"),
        ("step, w", "return w", "must return its new state"),
        ("step, w, recent=[]", "", "recent: .*buffer.*State belongs"),
        ("step, w, *, memory={}", "", "memory: .*buffer.*State belongs"),
        ("step, w, last=None", "", "default of last must be a number"),
        ("step, w, A=np.eye(6)", "", "A: .*matrix"),
        ("step, w, g=np.arange(6)", "", "same number for every feature"),
    ],
)
def test_an_invalid_signature_is_rejected(signature, body, message):
    with pytest.raises(InputError, match=f"rule.py, line 3: .*{message}"):
        trace_rule(compile_rule(body, signature=signature))
