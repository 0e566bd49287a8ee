"""The one file that a user attaches to a bug report."""

import contextlib
import importlib.metadata
import os
import platform
import re
import socket
import subprocess
import sys
from pathlib import Path

_SETTINGS = re.compile("(TORCH_)?(NCCL|GLOO)_|PYTORCH_|CUDA_|ARB_SHARE_GPU$")
_SECRET = re.compile("SECRET|TOKEN|KEY|PASSW|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
_SHORTEST_SECRET = 6  # characters; hiding "1" or "true" would garble the rest
_SMI = "--query-gpu=index,name,driver_version,memory.total,compute_mode,mig.mode.current"


def machine(checkout: Path) -> str:
    import torch

    facts = {
        "arb": _output("git", "-C", str(checkout), "describe", "--always", "--dirty"),
        "system": platform.platform(),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda or torch.version.hip or "none",
    }
    for package in ("numpy", "mpi4py"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    with contextlib.suppress(AttributeError):  # a build without it
        facts["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    facts["GPUs that torch sees"] = str(torch.cuda.device_count())
    facts["GPUs and driver"] = _output("nvidia-smi", _SMI, "--format=csv")
    facts["links"] = _output("nvidia-smi", "topo", "-m")
    for name in sorted(filter(_SETTINGS.match, os.environ)):
        facts[name] = "<hidden>" if _SECRET.search(name) else os.environ[name]
    return "\n".join(f"{k}:\n{v}" if "\n" in v else f"{k}: {v}" for k, v in facts.items())


def write(path: Path, sections: dict[str, str]) -> None:
    text = "".join(f"== {title}\n{body.rstrip()}\n\n" for title, body in sections.items())
    secrets = [value for name, value in os.environ.items() if _SECRET.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "<hidden>") if len(secret) >= _SHORTEST_SECRET else text
    host = socket.gethostname()
    for private, public in [
        (str(Path.home()), "~"),
        (host, "<host>"),
        (host.split(".")[0], "<host>"),
    ]:
        text = re.sub(rf"(?<!\w){re.escape(private)}(?!\w)", public, text) if private[1:] else text
    try:
        path.write_text(text, "utf-8", "replace")
    except OSError as error:
        print(f"{text}gpu-check: cannot write {path}: {error.strerror}", file=sys.stderr)
    else:
        print(f"Wrote {path.resolve()}: attach it to a bug report.")


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return f"no answer from {command[0]}"
    return (done.stdout or done.stderr).rstrip()
