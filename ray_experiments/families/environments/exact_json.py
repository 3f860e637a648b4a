"""Lossless JSON encoding of an environment's arguments.

JSON's own types are unchanged. Any other value becomes a mapping with one key, a tag such as
"$tuple". Only the name of an object without a tag is encoded, so it must be sent as a pickle.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_TAGS = {*_COLLECTIONS, "$dict", "$array", "$scalar", "$path", "$range", "$object"}


def encode(value: Any) -> Any:
    """Convert `value` to JSON types."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [encode(item) for item in value]
    if type(value) is dict:
        if all(type(key) is str for key in value) and _get_tag(value) is None:
            return {key: encode(item) for key, item in value.items()}
        return {"$dict": {json.dumps(encode(key)): encode(item) for key, item in value.items()}}
    if type(value) is tuple:
        return {"$tuple": [encode(item) for item in value]}
    if type(value) in (set, frozenset):
        return {f"${type(value).__name__}": sorted(map(encode, value), key=json.dumps)}
    if type(value) is np.ndarray and value.dtype.kind in "biufU":
        return {"$array": [str(value.dtype), list(value.shape), value.ravel().tolist()]}
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return {"$scalar": [str(value.dtype), value.item()]}
    if isinstance(value, Path):
        return {"$path": value.as_posix()}
    if type(value) is range:
        return {"$range": [value.start, value.stop, value.step]}
    return {"$object": getattr(value, "__name__", type(value).__name__)}


def decode(encoded: Any) -> Any:
    """Invert `encode`. Raise ValueError if `encoded` contains an "$object" tag."""
    if isinstance(encoded, list):
        return [decode(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    tag = _get_tag(encoded)
    if tag is None:
        return {key: decode(item) for key, item in encoded.items()}
    content = encoded[tag]
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(content))
    if tag == "$dict":
        return {decode(json.loads(key)): decode(item) for key, item in content.items()}
    if tag == "$array":
        dtype, shape, items = content
        return np.array(items, dtype).reshape(shape)
    if tag == "$scalar":
        dtype, item = content
        return np.dtype(dtype).type(item)
    if tag == "$path":
        return Path(content)
    if tag == "$range":
        return range(*content)
    raise ValueError(f"The object {content} was encoded only by name.")


def is_complete(encoded: Any) -> bool:
    """Return whether `decode` can rebuild the value."""
    try:
        decode(encoded)
    except ValueError:
        return False
    return True


def _get_tag(mapping: dict[str, Any]) -> str | None:
    if len(mapping) == 1 and (key := next(iter(mapping))) in _TAGS:
        return key
    return None
