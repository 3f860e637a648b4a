"""The words that a command's template gives."""

import argparse

import pytest
from absl import flags as absl_flags
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from ray_experiments.errors import InputError
from ray_experiments.families.user_code.commands import templates
from ray_experiments.families.user_code.seeds import compute_run_seed


def test_flags_give_the_parameters_that_have_no_place():
    words = templates.split_template("python 'a b.py' --rate {lr} s={seed} {{x}} ${y} {flags}")
    parameters = {
        "lr": 1e-4,
        "net": [64, 64],
        "on": True,
        "off": False,
        "unset": None,
        "t": "{seed}",
    }
    assert templates.fill_template(words, {"seed": 3}, parameters) == [
        *("python", "a b.py", "--rate", "0.0001", "s=3", "{x}", "${y}"),
        *("--net=[64,64]", "--on", "--no-off", "--t={seed}"),
    ]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("python a.py > log", "no shell"),
        ("A=1 python a.py", "no shell"),
        ("python 'a.py", "cannot be split"),
        ("python a.py x{flags}", "by itself"),
        ("", "empty"),
        ("python a.py {flags:narg}", "Did you mean 'nargs'"),
        ("python a.py {flags:absl,nargs}", "conflict on lists"),
        ("python a.py {flags:absl, hyphens}", "without spaces"),
        ("python a.py {seed:tiny}", "seed:small"),
    ],
)
def test_what_would_need_a_shell_is_refused(template, cause):
    with pytest.raises(InputError, match=cause):
        templates.split_template(template)


SINGLE = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(-999.9, 999.9),
    st.text("ab1 ,=[]{}$()'\"\\", max_size=8).filter(lambda text: "${" not in text),
)


@settings(max_examples=150)
@given(SINGLE | st.lists(SINGLE, max_size=3))
@example("\\a\\'\\")
@example([100.0, 1e30, 1234.5, -float("inf")])
@example("True")
@example("1e3")
def test_hydra_reads_an_override_as_the_value_given(value):
    [word] = templates.fill_template(["{overrides}"], {}, {"name": value})
    parsed = OverridesParser.create().parse_override(word).value()
    assert repr(OmegaConf.to_container(OmegaConf.create([parsed]), resolve=True)[0]) == repr(value)


def format_argv(template, **parameters):
    return templates.fill_template(templates.split_template(template), {}, parameters)


def test_hydra_resolves_interpolations_and_integers(tmp_path):
    from hydra import compose, initialize_config_dir

    (tmp_path / "config.yaml").write_text("{lr: 1, a: 0, b: 0, c: 0, d: 0, size: 0}")
    parameters = {"lr": 0.5, "a": "${lr}", "b": "it's ${lr}", "c": r"\${lr}", "d": ["${lr}"]}
    with initialize_config_dir(str(tmp_path)):
        config = compose("config", format_argv("{overrides}", **parameters, size=1e6))
    expected = {"lr": 0.5, "a": 0.5, "b": "it's 0.5", "c": "${lr}", "d": [0.5], "size": 1_000_000}
    assert repr(OmegaConf.to_container(config, resolve=True)) == repr(expected)


def test_integral_floats_are_formatted_as_integers():
    argv = format_argv("--size {size} {flags} x={a:1}", size=1e6, net=[1e2, 0.5], tau=1.0, cap=1e30)
    assert argv == ["--size", "1000000", "--net=[100,0.5]", "--tau=1.0", "--cap=1e+30", "x={a:1}"]


def parse_boolean(text):
    return {"true": True, "false": False}[text.lower()]


BOOLEAN_OPTIONS = {
    "": {"action": argparse.BooleanOptionalAction},
    "store_true,": {"action": "store_true"},
    "str2bool,": {"type": parse_boolean, "nargs": "?", "const": True},
}
PARAMETERS = st.fixed_dictionaries(
    {
        "use_gae": st.booleans(),
        "layer_sizes": st.lists(st.integers(-99, 999), min_size=1, max_size=3),
        "run_name": st.text("a_ -=,", max_size=5),
    }
)


def make_parser(boolean_style):
    parser = argparse.ArgumentParser()
    parser.add_argument("--use-gae", **BOOLEAN_OPTIONS[boolean_style])
    parser.add_argument("--layer-sizes", type=int, nargs="+")
    parser.add_argument("--run-name")
    return parser


@given(st.sampled_from(list(BOOLEAN_OPTIONS)), PARAMETERS)
def test_argparse_recovers_the_parameters(boolean_style, parameters):
    argv = format_argv(f"{{flags:{boolean_style}nargs,hyphens}}", **parameters)
    assert vars(make_parser(boolean_style).parse_args(argv)) == parameters


@pytest.mark.parametrize("boolean_style", BOOLEAN_OPTIONS)
def test_style_is_inferred_from_argparse_usage(boolean_style, capsys):
    parameters = {"use_gae": False, "layer_sizes": [1, 2]}
    with pytest.raises(SystemExit):
        make_parser(boolean_style).parse_args(format_argv("{flags}", **parameters))
    output, expected = capsys.readouterr().err, f"{{flags:{boolean_style}nargs,hyphens}}"
    assert expected in templates.suggest_fix(["{flags}"], parameters, output)
    assert not templates.suggest_fix([expected], parameters, output)


@given(PARAMETERS)
def test_absl_recovers_the_parameters(parameters):
    values = absl_flags.FlagValues()
    absl_flags.DEFINE_bool("use_gae", None, "", flag_values=values)
    absl_flags.DEFINE_list("layer_sizes", None, "", flag_values=values)
    absl_flags.DEFINE_string("run_name", None, "", flag_values=values)
    values(["train.py", *format_argv("{flags:absl}", **parameters)])
    parsed = values.flag_values_dict()
    assert parsed | {"layer_sizes": list(map(int, parsed["layer_sizes"]))} == parameters


def test_absl_error_suggests_its_style(capsys):
    from absl import app

    with pytest.raises(SystemExit):
        app.parse_flags_with_usage(["train.py", *format_argv("{flags}", use_gae=False)])
    output = capsys.readouterr().err
    assert "{flags:absl}" in templates.suggest_fix(["{flags}"], {"use_gae": False}, output)


def test_tyro_style_negates_the_last_part_of_a_nested_name():
    argv = format_argv("{flags:tyro}", **{"ppo.use_gae": False, "ppo.layer_sizes": [64, 32]})
    assert argv == ["--ppo.no-use-gae", "--ppo.layer-sizes", "64", "32"]


@pytest.mark.parametrize(("style", "item"), [("nargs", "--other"), ("comma", "a,b"), ("tyro", [1])])
def test_list_element_never_becomes_other_arguments(style, item):
    with pytest.raises(InputError, match="cannot express"):
        format_argv(f"{{flags:{style}}}", items=[item])


@settings(max_examples=5)
@given(st.integers(0, 2**62))
def test_small_seeds_differ_between_runs_and_reruns(study_seed):
    seeds = {
        int(
            templates.fill_template(
                ["{seed:small}"], {"seed": compute_run_seed(study_seed, run, fresh)}, {}
            )[0]
        )
        for run in range(1000)
        for fresh in (False, True)
    }
    assert len(seeds) == 2000
    assert 0 < min(seeds) < max(seeds) < 2**31 / 50_000
