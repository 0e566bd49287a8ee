"""Save an algorithm that exists only in memory, as in a notebook, as the text of a plugin.

Ranks are other processes, and know users' algorithms only as plugins. So the function is pickled
with the helpers and values that it uses, and the plugin unpickles it when it is loaded.
"""

import base64
import functools
import hashlib
import inspect
import io
import marshal
import pickle
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

import cloudpickle

from allreduce_bench.errors import InputError, one_line
from allreduce_bench.units import format_size

MAX_BYTES = 16 << 20  # of the pickle, which every rank is sent
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_CACHED_FUNCTION = type(functools.cache(len))


def plugin_text(function: Callable[..., Any]) -> str:
    """Return the text of a plugin that holds `function` and the values that it now uses."""
    name = function.__name__
    try:
        # The names in annotations that are text may mean nothing where the plugin is loaded.
        annotations = inspect.get_annotations(inspect.unwrap(function), eval_str=True)
        with _by_value(function.__module__):
            pickled = _Pickler.dumped((function, annotations))
            digest = hashlib.sha256(_DigestPickler.dumped((function, annotations))).hexdigest()
    except Exception as error:  # each object decides for itself how it refuses to be pickled
        raise InputError(
            f"{name} cannot be sent to other processes: {one_line(error)}; "
            "let it use only functions, modules and plain data"
        ) from None
    if len(pickled) > MAX_BYTES:
        raise InputError(
            f"{name} and the data that it uses are above the limit of {format_size(MAX_BYTES)}; "
            "let it compute that data instead"
        )
    return (
        f"# An algorithm that was given to arb as a function. The pickle below is what runs.\n#\n"
        f"{_source_as_comment(function)}\n"
        f"from {__name__} import restore\n\n"
        f"__saved__ = restore({_PYTHON!r}, {digest[:8]!r}, {base64.b64encode(pickled)!r})\n"
    )


@dataclass(frozen=True)
class Saved:
    """Saved holds a function that was restored from a plugin's text."""

    function: Callable[..., Any]
    digest: str  # a hash of the function; results are merged only if their hashes are equal

    @property
    def file(self) -> str:
        """Return the file or notebook cell that defined the function, for error messages."""
        return str(inspect.unwrap(self.function).__code__.co_filename)


def restore(python: str, digest: str, encoded: bytes) -> Saved:
    """Rebuild a function. The plugins that `plugin_text` writes call this."""
    if python != _PYTHON:  # another version's bytecode could crash this interpreter
        raise InputError(f"it was saved by Python {python}, and this is {_PYTHON}; use that one")
    function, annotations = pickle.loads(base64.b64decode(encoded))
    inspect.unwrap(function).__annotations__ = annotations
    return Saved(function, digest)


def _source_as_comment(function: Callable[..., Any]) -> str:
    try:
        source = inspect.getsource(function)
    except OSError:  # it was typed at a prompt
        source = f"The source of {function.__name__} is not known.\n"
    return textwrap.indent(source, "# ", lambda line: True)


@contextmanager
def _by_value(module_name: str) -> Iterator[None]:
    """Pickle the code of a module's functions, and not just their names.

    The module's file may have changed since it was imported, and the digest must cover the code.
    """
    module = sys.modules.get(module_name)
    if module is None or module_name in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):
    """This pickler can also pickle a notebook's `functools.cache` functions, less their caches."""

    @classmethod
    def dumped(cls, value: object) -> bytes:
        stream = io.BytesIO()
        cls(stream).dump(value)
        return stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file name that errors cite
            return marshal.loads, (marshal.dumps(value),)
        by_value = ("__main__", *cloudpickle.list_registry_pickle_by_value())
        if isinstance(value, _CACHED_FUNCTION) and value.__module__ in by_value:
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            return _as_a_new_class(reduced)
        return reduced


def _as_a_new_class(reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Drop the random ID by which cloudpickle recognises a class that it pickles by value.

    With the ID, unpickling in the user's process would overwrite the methods of the user's own
    class with copies, which would never see a helper that is edited later.
    """
    make, (*arguments, _class_id, extra), *state = reduced
    return make, (*arguments, None, extra), *state


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


class _DigestPickler(_Pickler):
    """This pickler makes the bytes that are hashed. It leaves out file names and line numbers.

    Otherwise the hash would change whenever a notebook's kernel restarts and renames its cells.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            names = value.co_name, value.co_names, value.co_varnames, value.co_freevars
            return tuple, ((value.co_code, value.co_exceptiontable, value.co_consts, *names),)
        return super().reducer_override(value)
