"""Colors, markers and dashes of lines. This module does not import Matplotlib."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

TEXT_COLOR, GREY, GRID_COLOR = "#1a1a1a", "#767676", "#e8e8e8"
BLUE, VERMILLION = "#0072b2", "#d55e00"


class LineStyle(NamedTuple):
    """How a line is drawn, in matplotlib's terms. Markers tell lines apart where colors cannot."""

    color: str
    marker: str = ""
    linestyle: Any = "-"

    def to_kwargs(self) -> dict[str, Any]:
        """Return the style as keyword arguments of `Axes.plot`."""
        return self._asdict()


# Okabe and Ito's palette and Paul Tol's muted one, both made for color-blind readers.
BUILT_IN_STYLES = {
    "TD": LineStyle(TEXT_COLOR, "o"),
    "GTD": LineStyle(BLUE, "s"),
    "GTD2": LineStyle("#56b4e9", "D"),
    "PGTD2": LineStyle("#332288", "^"),
    "HTD": LineStyle("#44aa99", "v"),
    "TDRC": LineStyle("#117733", "P"),
    "ETD": LineStyle(VERMILLION, "X"),
    "ETDLB": LineStyle("#e69f00", "*"),
    "TB": LineStyle("#882255", "<"),
    "Vtrace": LineStyle("#cc79a7", ">"),
    "ABTD": LineStyle("#999933", "p"),
    "PG": LineStyle(BLUE, "o"),
    "PPO": LineStyle(VERMILLION, "s"),
    "RLlibPPO": LineStyle("#882255", "D"),
}
# Names that users often give their own code. A hash might give two of them one color.
_COMMON_STYLES = {
    "QLearning": LineStyle("#b2182b", "o"),
    "Sarsa": LineStyle("#22b5dd", "s"),
    "ExpectedSarsa": LineStyle("#003f7f", "D"),
    "DQN": LineStyle("#009e73", "^"),
    "SAC": LineStyle("#7b4fe0", "v"),
    "TD3": LineStyle("#ccaa00", "P"),
    "DDPG": LineStyle("#777777", "X"),
    "A2C": LineStyle("#ee3377", "<"),
    "REINFORCE": LineStyle("#663300", ">"),
}
_CUSTOM_COLORS = [style.color for style in _COMMON_STYLES.values()]  # All are distinct.
SERIES_COLORS = [
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#e69f00",
    "#cc79a7",
    "#56b4e9",
    "#1a1a1a",
    "#882255",
    "#999933",
]
# Each color's counterpart on a dark page. Lightening them all alike would make several near-equal.
DARK_COLORS = {
    **{"#1a1a1a": "#f2f2f2", "#0072b2": "#3d7eff", "#56b4e9": "#7fdcff", "#332288": "#ab7dff"},
    **{"#44aa99": "#12b5a5", "#117733": "#62dd3c", "#d55e00": "#ff6a1f", "#e69f00": "#ffd02e"},
    **{"#882255": "#ea2a85", "#cc79a7": "#ffa8cf", "#999933": "#9c9a48", "#b2182b": "#ff4747"},
    **{"#22b5dd": "#40e0f0", "#003f7f": "#6f9dff", "#009e73": "#22cf85", "#7b4fe0": "#c78cff"},
    **{"#ccaa00": "#e8dc30", "#777777": "#a0a0a0", "#ee3377": "#ff66b8", "#663300": "#c98a4b"},
}
_MARKERS = "osD^vPX<>pd*"
_DASHES = ["-", "--", "-."]
_CUSTOM_STYLES = [
    LineStyle(color, marker, dashes)
    for color in _CUSTOM_COLORS
    for marker in _MARKERS.removesuffix("*")  # A star is too small to stand for an algorithm.
    for dashes in _DASHES
]


def assign_algorithm_styles(algorithms: Iterable[str]) -> dict[str, LineStyle]:
    """Assign each algorithm a style, which is the same in every study.

    A user's own algorithm gets its style from a hash of its name. In the rare study where two
    names give the same style, the one that is later in the alphabet takes another style.
    """
    names = list(algorithms)
    styles = BUILT_IN_STYLES | _COMMON_STYLES
    for name in sorted(set(names) - set(styles)):
        candidates = (_hash_to_style(name, attempt) for attempt in range(100))
        free = (style for style in candidates if style not in styles.values())
        styles[name] = next(free, _hash_to_style(name, 0))
    return {name: styles[name] for name in names}


def _hash_to_style(name: str, attempt: int) -> LineStyle:
    digest = hashlib.sha256(ascii((name, attempt)).encode()).digest()
    return _CUSTOM_STYLES[int.from_bytes(digest) % len(_CUSTOM_STYLES)]


def assign_series_styles(labels: Iterable[str]) -> dict[str, LineStyle]:
    """Assign each label a color and a marker. The dashes change when colors repeat."""
    styles = {}
    for index, label in enumerate(dict.fromkeys(labels)):
        repeats, color = divmod(index, len(SERIES_COLORS))
        marker, dashes = _MARKERS[index % len(_MARKERS)], _DASHES[repeats % len(_DASHES)]
        styles[label] = LineStyle(SERIES_COLORS[color], marker, dashes)
    return styles


def assign_instance_styles(algorithm_by_label: Mapping[str, str]) -> dict[str, LineStyle]:
    """Assign each curve's label a style that is based on its algorithm's.

    An algorithm's first curve has its style, and its others have its color with other dashes and
    markers. Where all belong to one algorithm, or one has more curves than there are kinds of
    dashes, each curve gets its own color instead.
    """
    algorithm_styles = assign_algorithm_styles(algorithm_by_label.values())
    max_curve_count = max(Counter(algorithm_by_label.values()).values(), default=0)
    if max_curve_count > len(_DASHES) or (max_curve_count > 1 and len(algorithm_styles) == 1):
        return assign_series_styles(algorithm_by_label)
    styles = {}
    for algorithm, first in algorithm_styles.items():
        labels = [label for label, owner in algorithm_by_label.items() if owner == algorithm]
        for index, label in enumerate(labels):
            marker = _MARKERS[(_MARKERS.index(first.marker) + index) % len(_MARKERS)]
            dashes = _DASHES[(_DASHES.index(first.linestyle) + index) % len(_DASHES)]
            styles[label] = LineStyle(first.color, marker, dashes)
    return styles
