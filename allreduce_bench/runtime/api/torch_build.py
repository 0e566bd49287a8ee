"""Compile the torch backend's C++ extension against the installed torch, and cache the result.

The extension cannot be built with the package, because it depends on the exact version of torch.
This module calls the compiler directly, because torch's own builder needs ninja, and leaves a stale
lock file if it is killed.
"""

import fcntl
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

from allreduce_bench.errors import Unsupported, describe, one_line
from allreduce_bench.runtime import torch_private
from allreduce_bench.runtime.native import binding

LONGEST_BUILD = 1200  # seconds
_MODULE = "arb_c10d"
_SOURCES = Path(__file__).with_name("c10d")
_NATIVE = Path(binding.__file__).parent


class NoBuild(Unsupported):
    """This error means that the backend's C++ extension cannot be built or loaded."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}; {fix}")
        self.cause, self.fix = cause, fix


def cache_folder() -> Path:
    if named := os.environ.get("ARB_CACHE"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "allreduce_bench"


def cached_file() -> Path:
    """Return the path of the compiled extension in the cache. The file may not exist yet.

    The name depends on the C++ sources and on the versions of torch and Python.
    """
    import torch

    digest = hashlib.sha256(f"{torch.version.git_version} {platform.libc_ver()}".encode())
    for source in sorted([*_SOURCES.glob("*pp"), _NATIVE / "queue.h", _NATIVE / "status.h"]):
        digest.update(source.read_bytes())
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    return cache_folder() / f"torch-{torch.__version__}-{digest.hexdigest()[:16]}{suffix}"


@functools.cache
def load() -> ModuleType:
    """Return the backend's C++ extension module, and compile it first if it is not in the cache.

    If that fails, raise NoBuild with the cause and the fix.
    """
    if not binding.is_built():
        raise NoBuild("it lacks arb's C core", "install a C compiler, and install arb again")
    file = cached_file()
    try:
        if not file.exists():
            _build_once(file)
        spec = importlib.util.spec_from_file_location(_MODULE, file)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except OSError as error:
        raise NoBuild(
            f"it cannot keep its build ({describe(error)})", "set ARB_CACHE to a writable folder"
        ) from None
    except ImportError as error:
        raise NoBuild(f"its build does not load ({one_line(error)})", f"delete {file}") from None
    return module


def _build_once(file: Path) -> None:
    """Compile the extension into `file`, unless another process does so first.

    A file lock makes the other processes wait. The system releases the lock if its holder dies.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if file.exists():
            return
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            draft = Path(folder, file.name)
            _compile(draft)
            draft.replace(file)


def _compile(target: Path) -> None:
    import torch

    advice = "install a C++ compiler and Python's headers (on Debian: g++ python3-dev)"
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise NoBuild(f"{headers} has no Python.h", advice)
    home = Path(torch.__file__).parent
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [
        *compiler,
        "-std=c++20" if torch.__version__ >= "2.12" else "-std=c++17",
        *("-O1", "-w", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch_private.uses_cxx11_abi())}",
        *(f'-D{name}="{value}"' for name, value in torch_private.pybind_abi().items()),
        *(f"-I{folder}" for folder in (_NATIVE, home / "include", headers)),
        str(_SOURCES / "backend.cpp"),
        *(f"-L{home / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10", "-o", str(target)),
    ]
    if sys.platform == "darwin":  # Python and the C core are found when it is loaded
        command += ["-undefined", "dynamic_lookup"]
    print(f"arb: building the backend for torch {torch.__version__}, once", file=sys.stderr)
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=LONGEST_BUILD
        )
    except FileNotFoundError:
        raise NoBuild(f"there is no {compiler[0]}", advice) from None
    except subprocess.TimeoutExpired:
        raise NoBuild(
            f"its build took more than {LONGEST_BUILD} s", "try on an idle host"
        ) from None
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        cause = one_line(errors[0] if errors else done.stderr) or f"exit code {done.returncode}"
        raise NoBuild(f"{compiler[0]} failed ({cause})", "set CXX to a compiler for C++20")
