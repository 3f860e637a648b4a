import pytest


@pytest.fixture
def store_pg_study(stored):
    """Stores a small CartPole study."""

    def store_study(grid, *out, **config):
        study = {"name": "pole", "env": "CartPole-v1", "runs": 3}
        study |= {} if "total_steps" in config else {"iterations": 4}
        algorithms = {"PG": {"batch_size": 40, "size": 4} | grid}
        return stored(study | {"algorithms": algorithms} | config, *out)

    return store_study


@pytest.fixture
def store_function_study(stored):
    """Stores a study of functions, which are given as {name: (function, grid)}."""

    def store_study(algorithms, *out, **config):
        study = {"name": "mine", "runs": 3}
        study["functions"] = {name: function for name, (function, _) in algorithms.items()}
        study["algorithms"] = {name: grid for name, (_, grid) in algorithms.items()}
        return stored(study | config, *out)

    return store_study


@pytest.fixture
def saved_charts(monkeypatch):
    """The charts that this process renders as files."""
    from ray_experiments.analysis.plots.chart import Chart

    charts, png = [], Chart.to_png
    monkeypatch.setattr(Chart, "to_png", lambda chart: charts.append(chart) or png(chart))
    return charts
