"""This module starts MPI ranks on this machine, with the MPI library's own mpiexec."""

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
    """Move this process into a network namespace with only loopback, where that is possible.

    MPI launchers would otherwise listen on every interface of the machine.
    """
    if sys.platform == "linux" and not namespaces.rehearse(namespaces.isolate):
        namespaces.isolate()


def variables(setting: Setting) -> dict[str, str]:
    """Return the environment variables for the MPI ranks of this setting.

    The user's variables override arb's, with two exceptions: the variables that keep traffic on the
    emulated network, and the variable that `--recover` needs.
    """
    env = mpi.environment() | dict(setting.variables)
    if not mpi.installed().is_open_mpi:
        return {"I_MPI_FABRICS": "shm"} | env if mpi.installed().vendor == "Intel MPI" else env
    usual = _EAGER.copy() if setting.rate_mbit else {}
    if setting.oversubscribed:
        usual["mpi_yield_when_idle"] = "1"
    needed = _ON_FABRIC | {"coll": _over_links(env)} if setting.rate_mbit else {}
    if setting.recover:
        needed["mpi_ft_enable"] = "1"
    first, last = ({f"OMPI_MCA_{k}": v for k, v in each.items()} for each in (usual, needed))
    return first | env | last


def _over_links(env: dict[str, str]) -> str:
    """Return a value for OMPI_MCA_coll that keeps Open MPI's collectives on the emulated links.

    The value is the user's own choice in `env`, without the components that use shared memory. Open
    MPI takes a list of components to use or, after a `^`, a list of components to avoid.
    """
    chosen = env.get("OMPI_MCA_coll") or "^"
    names = [name for name in chosen.lstrip("^").split(",") if name not in ("", *_THROUGH_MEMORY)]
    return "^" + ",".join([*names, *_THROUGH_MEMORY]) if chosen[0] == "^" else ",".join(names)


def _open_mpi_options(setting: Setting, env: dict[str, str]) -> list[str]:
    """Return the options for Open MPI's launcher, and add the variables it needs to `env`."""
    options = ["--host", f"localhost:{len(setting.processes)}", "--oversubscribe"]
    if os.geteuid() == 0:
        options.append("--allow-run-as-root")
    if setting.recover:
        options += ["--with-ft", "ulfm"]
    if setting.oversubscribed:
        options += ["--bind-to", "none"]
    elif sys.platform == "linux":
        # Open MPI binds to cores by default, but not with --oversubscribe.
        options += ["--bind-to", "core:overload-allowed"]
    if setting.rate_mbit:
        env["PMIX_MCA_ptl_base_if_include"] = network.HUB_DEVICE
        env["PMIX_MCA_ptl_base_remote_connections"] = "1"
    env.setdefault("OMPI_MCA_btl", _without_tcp(setting))
    return options


def _without_tcp(setting: Setting) -> str:
    """Return a value for OMPI_MCA_btl, Open MPI's list of transports, that turns TCP off.

    TCP is not used on one host, but it would still open a listening port. If the user's settings
    exclude some transports, TCP is added to those. If they list the transports to use, that list is
    returned unchanged.
    """
    library = setting.backend.own(variables(replace(setting, variables=())))
    chosen = library.settings().get("OMPI_MCA_btl")
    if not chosen:
        return "^tcp"
    return f"{chosen},tcp" if chosen.startswith("^") else chosen


def workers(setting: Setting, ticket: child.Ticket, module: str = child.__name__) -> "MpiRanks":
    """Start the workers through mpiexec. Each worker runs the Python module `module`."""
    return MpiRanks(setting, [module], {child.TICKET: json.dumps(asdict(ticket))})


def run(setting: Setting, program: Sequence[str], seconds: float) -> int:
    """Run `program` as a separate MPI job, even from inside another one. Return its exit code."""
    ranks = MpiRanks(setting, program, {}, prefer_private_network)
    try:
        return ranks.process.wait(seconds)
    except subprocess.TimeoutExpired:
        raise ArbError(f"it did not end within {seconds:g} s") from None
    finally:
        ranks.end(orderly=False)


class _TemporaryFolder:
    """This is a private folder that is removed even if this process is killed.

    A shell waits on a pipe from this process, and then removes the folder. The wait ends when
    `remove` writes a line, or when this process dies and the pipe closes.
    """

    def __init__(self) -> None:
        self.path = os.path.abspath(tempfile.mkdtemp(prefix="arb-"))
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read line; command -p rm -rf "$0"', self.path],
            cwd="/",
            stdin=subprocess.PIPE,
            start_new_session=True,  # so that Ctrl-C does not end it
        )

    def remove(self) -> None:
        self._shell.communicate(b"\n")


class MpiRanks:
    """This starts an mpiexec process with its ranks, and ends it afterwards."""

    def __init__(
        self,
        setting: Setting,
        program: Sequence[str],
        more: Mapping[str, str],
        before: Callable[[], None] | None = None,
    ) -> None:
        """Start mpiexec. Each rank runs `program`, which is a Python module and its arguments.

        `more` holds extra environment variables. `before` is called in the new process, just before
        mpiexec starts.
        """
        # A batch job's variables would make the launcher reach for the job's other hosts.
        env = {**mpi.apart_from_job(variables(setting)), **more}
        # Open MPI names its temporary files after mpiexec's process id, and leaves them if it is
        # killed. In a shared folder, they would stop a later mpiexec that gets the same id.
        self._folder = _TemporaryFolder()
        env["TMPDIR"] = self._folder.path
        if mpi.installed().is_open_mpi:
            options = _open_mpi_options(setting, env)
        else:
            options = ["-launcher", "fork", "-hosts", "127.0.0.1"]
        if mpi.installed().vendor == "Intel MPI":
            # Only `-env` wins over an mpiexec.conf, which could otherwise undo a forced algorithm.
            for name, value in setting.variables:
                options += ["-env", name, value]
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
        """Raise ArbError, with the launcher's output, if the launcher has already ended."""
        if self.process.poll() is not None:
            words = " ".join(self._output().replace("--", "").split())[:400]
            raise ArbError(f"mpiexec ended before its ranks joined: {words}")

    def end(self, orderly: bool) -> None:
        """Wait a few seconds for mpiexec to exit, and then send it SIGTERM and finally SIGKILL.

        The wait lets mpiexec notice that its ranks are gone, and remove its temporary files. If the
        run was `orderly`, mpiexec's output is copied to stderr.
        """
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(4 if number == signal.SIGTERM else 2)
                break
            os.killpg(self.process.pid, number)
        self.process.wait()
        self._folder.remove()
        if orderly:
            sys.stderr.write(self._output())
        self._log.close()
