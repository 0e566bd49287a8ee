"""Every Python process under `arb exec` runs this file as it starts.

The file only arranges for Gloo to be replaced if torch is imported later. A Python that is old, or
that lacks arb, may run it too. So it uses no recent syntax, and at first it imports nothing new.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_C10D = "torch.distributed.distributed_c10d"


class _AwaitTorch:
    """This import hook replaces Gloo just after torch's module `distributed_c10d` is imported.

    The other hooks on `sys.meta_path` still find and load that module.
    """

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != _C10D:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None:
            return None
        run = spec.loader.exec_module

        def run_and_replace_gloo(module: "Any") -> None:
            run(module)
            if module.__name__ == _C10D:
                _replace_gloo(module)

        spec.loader.exec_module = run_and_replace_gloo
        return spec


def _replace_gloo(c10d: "Any") -> None:
    """Replace Gloo in torch's module `c10d`. A failure here must not stop the user's program."""
    try:
        from allreduce_bench.runtime.api import in_place_of_gloo

        in_place_of_gloo.install(c10d)
    except Exception as error:
        import runpy

        cause = f"{sys.executable} cannot load arb ({error}); install arb for that Python"
        reports = os.path.join(os.path.dirname(_FOLDER), "exec_reports.py")
        runpy.run_path(reports)["send_obstacle"](cause)


def _run_the_hidden_sitecustomize() -> None:
    """Remove this folder from `sys.path`, and import the user's own `sitecustomize`, if any."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)  # Python's import of this file expects an entry


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AwaitTorch())
    _run_the_hidden_sitecustomize()
