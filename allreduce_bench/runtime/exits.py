"""This module gives an exit hook to the forked children of `multiprocessing`.

Such a child ends with `os._exit`, so it runs neither `atexit` nor `weakref.finalize`. On Linux,
`multiprocessing.Process` starts its children in this way by default.
"""

import sys
from collections.abc import Callable


def at_forked_exit(action: Callable[[], object]) -> Callable[[], object]:
    """Have `action` run when this process's target function ends, if `multiprocessing` forked it.

    The newest action runs first. Other threads may still be running then. In any other process,
    `action` is never run. Returns a function that cancels `action`.
    """
    if "multiprocessing" in sys.modules:
        import multiprocessing.util

        is_child = multiprocessing.parent_process() is not None
        if is_child and multiprocessing.get_start_method(allow_none=True) != "spawn":
            return multiprocessing.util.Finalize(None, action, exitpriority=0).cancel
    return lambda: None
