"""Encode the values that ranks exchange as JSON, and decode them again.

This package's frozen dataclasses keep their types. Their fields may hold JSON values, tuples,
frozensets, bytes and other such dataclasses.
"""

import dataclasses
import json
import sys
from typing import Any

import numpy as np

_PACKAGE = __name__.partition(".")[0]


def encode(value: object) -> bytes:
    return json.dumps(value, default=_plain).encode()


def decode(text: bytes | bytearray) -> Any:
    """Return the value that `encode` turned into `text`. Sequences come back as tuples."""
    return _frozen(json.loads(text, object_hook=_typed))


def _plain(value: Any) -> object:
    """Convert a frozenset, bytes, a numpy scalar or a dataclass to a form that JSON can hold."""
    if isinstance(value, frozenset):
        return {"$set": list(value)}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, np.generic):
        return value.item()
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {"$type": [type(value).__module__, type(value).__name__], **fields}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _typed(plain: dict[str, Any]) -> Any:
    """Rebuild the value that `_plain` turned into the JSON object `plain`."""
    match fields := {name: _frozen(value) for name, value in plain.items()}:
        case {"$set": items}:
            return frozenset(items)
        case {"$bytes": digits}:
            return bytes.fromhex(digits)
        case {"$type": (module, name), **given}:
            kind = vars(sys.modules[module])[name]
            if not (dataclasses.is_dataclass(kind) and kind.__module__.startswith(f"{_PACKAGE}.")):
                raise ValueError(f"{name} is no message")
            return kind(**given)  # type: ignore[operator]
    return fields
