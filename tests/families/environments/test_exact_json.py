import json
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ray_experiments.families.environments import exact_json

plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
hashable = plain | st.tuples(plain, plain) | st.sampled_from(["$tuple", "$dict", Path("a/b")])
numeric = st.sampled_from(["int8", "float32", "bool", "uint64"]).map(np.dtype)
values = st.recursive(
    hashable | arrays.arrays(numeric, (2, 0)) | arrays.arrays(numeric, (2, 1)) | st.just(range(3)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(hashable, inner, max_size=3)
        | numeric.map(lambda dtype: dtype.type(1))
    ),
    max_leaves=6,
)


@given(values)
def test_arguments_round_trip_exactly(value):
    stored = json.loads(json.dumps(exact_json.encode(value)))
    assert repr(exact_json.decode(stored)) == repr(value)


def test_json_types_are_unchanged():
    value = {"a": [1, 2.5, None], "b": {"c": True, "d": "text"}}
    assert exact_json.encode(value) == value
