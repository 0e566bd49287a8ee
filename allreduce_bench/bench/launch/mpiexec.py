"""Start MPI ranks on this machine with the launcher that belongs to the library."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace

from allreduce_bench.bench.cluster import mpi
from allreduce_bench.bench.cluster.fabric import namespaces, network
from allreduce_bench.bench.launch import child
from allreduce_bench.bench.measure.setting import Setting
from allreduce_bench.errors import ArbError

# A rendezvous reply would queue behind bulk data on a shaped link, so messages go eagerly.
_EAGER = {
    f"btl_tcp_{name}": "16777216" for name in ("eager_limit", "rndv_eager_limit", "max_send_size")
}
_THROUGH_MEMORY = ("sm", "xhc")  # collective components that would go round the links
_ON_FABRIC = {
    "pml": "ob1",
    "btl": "tcp,self",
    "btl_tcp_if_include": network.DEVICE,
}


def prefer_private_network() -> None:
    """MPI launchers listen on every interface, so where possible they get none but loopback."""
    if sys.platform == "linux" and not namespaces.rehearse(namespaces.isolate):
        namespaces.isolate()


def variables(setting: Setting) -> dict[str, str]:
    """The ranks' environment. The user's settings win, except those that keep to the fabric."""
    env = mpi.environment() | dict(setting.variables)
    if not mpi.installed().is_open_mpi:
        return {"I_MPI_FABRICS": "shm"} | env if mpi.installed().vendor == "Intel MPI" else env
    usual = _EAGER.copy() if setting.rate_mbit else {}
    usual |= {"mpi_yield_when_idle": "1"} if setting.oversubscribed else {}
    needed = _ON_FABRIC | {"coll": _over_links(env)} if setting.rate_mbit else {}
    needed |= {"mpi_ft_enable": "1"} if setting.recover else {}
    first, last = ({f"OMPI_MCA_{k}": v for k, v in each.items()} for each in (usual, needed))
    return first | env | last


def _over_links(env: dict[str, str]) -> str:
    """The user's choice of collective components, which is a list or, after ^, its opposite."""
    chosen = env.get("OMPI_MCA_coll") or "^"
    names = [name for name in chosen.lstrip("^").split(",") if name not in ("", *_THROUGH_MEMORY)]
    return "^" + ",".join([*names, *_THROUGH_MEMORY]) if chosen[0] == "^" else ",".join(names)


def _open_mpi_options(setting: Setting, env: dict[str, str]) -> list[str]:
    options = ["--host", f"localhost:{len(setting.processes)}", "--oversubscribe"]
    options += ["--allow-run-as-root"] * (os.geteuid() == 0)
    options += ["--with-ft", "ulfm"] * setting.recover
    if setting.oversubscribed:
        options += ["--bind-to", "none"]
    elif sys.platform == "linux":  # as it would by itself, had it not been allowed to oversubscribe
        options += ["--bind-to", "core:overload-allowed"]
    if setting.rate_mbit:
        env["PMIX_MCA_ptl_base_if_include"] = network.HUB_DEVICE
        env["PMIX_MCA_ptl_base_remote_connections"] = "1"
    env.setdefault("OMPI_MCA_btl", _without_tcp(setting))
    return options


def _without_tcp(setting: Setting) -> str:
    """Return the transports that Open MPI's files choose, less TCP unless they ask for it.

    TCP is unused on one host, but it would listen.
    """
    library = setting.backend.own(variables(replace(setting, variables=())))
    chosen = library.settings().get("OMPI_MCA_btl")
    if not chosen:
        return "^tcp"
    return f"{chosen},tcp" if chosen.startswith("^") else chosen


def workers(setting: Setting, ticket: child.Ticket) -> "MpiRanks":
    return MpiRanks(setting, [child.__name__], {child.TICKET: json.dumps(asdict(ticket))})


def run(setting: Setting, program: Sequence[str], seconds: float) -> int:
    """The exit code of a job of its own, even from within another's."""
    ranks = MpiRanks(setting, program, {}, prefer_private_network)
    try:
        return ranks.process.wait(seconds)
    except subprocess.TimeoutExpired:
        raise ArbError(f"it did not end within {seconds:g} s") from None
    finally:
        ranks.end(orderly=False)


class MpiRanks:
    def __init__(
        self,
        setting: Setting,
        program: Sequence[str],
        more: Mapping[str, str],
        before: Callable[[], None] | None = None,
    ) -> None:
        """`program` is a module and its arguments. `before` runs in the launcher's process."""
        # A batch job's variables would make the launcher reach for the job's other hosts.
        env = {**mpi.apart_from_job(variables(setting)), **more}
        if mpi.installed().is_open_mpi:
            options = _open_mpi_options(setting, env)
        else:
            options = ["-launcher", "fork", "-hosts", "127.0.0.1"]
        command = [mpi.launcher(), *options, "-n", str(len(setting.processes))]
        # Shown only if it helps: a launcher's report of a dead rank would bury the diagnosis.
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, sys.executable, "-m", *program],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
            preexec_fn=before,
        )

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def check(self) -> None:
        if self.process.poll() is not None:
            words = " ".join(self._output().replace("--", "").split())[:400]
            raise ArbError(f"mpiexec ended before its ranks joined: {words}")

    def end(self, orderly: bool) -> None:
        """The launcher removes its own files when it is left to notice that its ranks are gone."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(4 if number == signal.SIGTERM else 2)
                break
            os.killpg(self.process.pid, number)
        self.process.wait()
        if orderly:
            sys.stderr.write(self._output())
        self._log.close()
