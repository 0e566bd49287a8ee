"""Run each GPU path from a temporary copy of the package, and write a report of them."""

import argparse
import csv
import importlib.util
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import report

HERE = Path(__file__).resolve().parent
LIMIT = 300  # seconds for one path
SCHEDULES = "algo=ring,doubling,halving,tree,circulant,oneshot,twoshot,rmult"
BRIEFLY = "iters=6 warmup=1 timeout=30s csv=rows.csv"
LOG_LINES = 200  # of each output, in the report
AGREEMENT = 1.5  # the factor by which `vendor` may differ from a plain loop


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


@dataclass(frozen=True)
class Bench:
    folder: Path
    env: dict[str, str]
    gpus: int
    has_core: bool
    rehearsal: bool
    log: list[str] = field(default_factory=list)  # the present path's commands and their output

    @property
    def ranks(self) -> int:
        return min(4, max(2, self.gpus))

    def shares(self, ranks: int) -> bool:
        return ranks > self.gpus and not self.rehearsal

    def python(self, *arguments: object, torchrun: int = 0) -> tuple[int, str, str]:
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", torchrun]
        launcher += ["--log-dir", os.devnull]  # otherwise torchrun leaves a folder in /tmp
        with socket.create_server(("127.0.0.1", 0)) as free:  # the host name may not resolve
            launcher += ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
        command = [sys.executable, *(launcher if torchrun else []), *arguments]
        sharing = {"ARB_SHARE_GPU": "1", "NCCL_IB_DISABLE": "1"}
        env = self.env | sharing if self.shares(torchrun or self.ranks) else self.env
        self.log.append(f"$ {' '.join(map(str, arguments))}")
        capture = partial(tempfile.TemporaryFile, "w+", errors="replace")
        with capture() as out, capture() as err:
            process = subprocess.Popen(
                list(map(str, command)), cwd=self.folder, env=env, stdout=out, stderr=err
            )
            try:
                process.wait(LIMIT)
            except subprocess.TimeoutExpired:
                print(f"\nno end after {LIMIT} s", file=err, flush=True)
            finally:
                process.terminate()  # both launchers then end their ranks
                try:
                    process.wait(40)
                finally:
                    process.kill()
                    out.seek(0)
                    err.seek(0)
                    said, complained = out.read(), err.read()
                    self.log.extend(_ends(said) + _ends(complained))
            self.log.append(f"exit code {process.returncode}")
            return process.returncode, said, complained

    def need_core(self) -> None:
        if not self.has_core:
            raise Skipped("it needs the C core, and no C compiler built it")

    def rows(
        self, flags: str, statuses: tuple[str, ...] = ("ok",), torchrun: int = 0
    ) -> list[dict[str, str]]:
        """The rows of a run, all of which must have one of `statuses`."""
        if self.rehearsal:
            flags = flags.replace("=nccl", "=gloo").replace("=cuda", "=cpu") + " no_emulate"
        arguments = f"ranks={torchrun or self.ranks} {BRIEFLY} {flags}".split()
        (table := self.folder / "rows.csv").unlink(missing_ok=True)  # NCCL logs to stdout
        code, out, err = self.python(HERE / "run.py", *arguments, torchrun=torchrun)
        text = table.read_text() if table.exists() else ""
        rows = list(csv.DictReader(io.StringIO(text)))
        self.log.extend(_ends(text))
        problems = [
            "{collective}, {algo} at {bytes} bytes is {status}: {note}".format(**row)
            for row in rows
            if row["status"] not in statuses
            or row["device"] != ("cpu" if self.rehearsal else "cuda")
        ]
        if code or problems or not rows:
            raise Failed("\n".join([(out + err).strip(), *problems[:5]]))
        return rows


def _ends(output: str) -> list[str]:
    lines, half = output.splitlines(), LOG_LINES // 2
    return lines if len(lines) <= LOG_LINES else [*lines[:half], "...", *lines[-half:]]


def run(flags: str, bench: Bench, core: bool = False, graphs: bool | None = None) -> str:
    if core:
        bench.need_core()
    rows = bench.rows(flags)
    graphed = any("CUDA graph" in row["plan"] for row in rows)
    if graphs is not None and graphed != graphs and not bench.rehearsal:
        raise Failed(f"CUDA graphs were {'' if graphed else 'not '}used")
    return f"{len(rows)} cases, {rows[0]['library']}"


def large(bench: Bench) -> str:
    """Graphs and validation, at a size that is past every threshold."""
    size = "8M" if bench.rehearsal else "256M"
    return run(f"backend=nccl algo=ring,halving sizes={size}", bench, graphs=True)


def uneven(bench: Bench) -> str:
    """Run an all-to-all in which the first rank sends nothing, and the last receives nothing."""
    ranks = range(bench.ranks)
    rows = (
        ",".join(str(sender * (ranks[-1] - receiver)) for receiver in ranks) for sender in ranks
    )
    (bench.folder / "uneven.csv").write_text("\n".join(rows))
    flags = "backend=nccl collective=alltoall matrix=uneven.csv algo=oneshot,ring sizes=4112,8M"
    return run(flags, bench)


def staged_others(bench: Bench) -> str:
    """Run the collectives in OTHERS on GPU buffers through Gloo.

    Gloo cannot send from a GPU, so its own sendrecv is the one case that may be unsupported.
    """
    flags = f"backend=gloo device=cuda {OTHERS} algo=auto sizes=4112,4M"
    rows = bench.rows(flags, ("ok", "unsupported"))
    for row in rows:
        if row["status"] != "ok" and (row["collective"], row["algo"]) != ("sendrecv", "vendor"):
            raise Failed(f"{row['algo']} does not run {row['collective']}: {row['note']}")
    return f"{len(rows)} cases, {rows[0]['library']}"


def vendor_time(bench: Bench) -> str:
    """At a small size ours may be the quicker, since a graph spares it Python's time."""
    small, big = "4096", str((1 if bench.rehearsal else 64) << 20)
    device = "cpu" if bench.rehearsal else "cuda"
    code, out, err = bench.python(HERE / "plain.py", device, small, big, torchrun=bench.ranks)
    if code:
        raise Failed(out + err)
    plain = json.loads(next(line for line in out.splitlines() if line.startswith("{")))
    rows = bench.rows(f"backend=nccl algo=ring sizes={small},{big} mode=stream")
    ours = {row["bytes"]: float(row["time_us"]) for row in rows if row["algo"] == "vendor"}
    detail = "; ".join(f"{n} bytes: {ours[n]:.1f} us, plain loop {plain[n]:.1f}" for n in plain)
    if bench.rehearsal or bench.shares(bench.ranks):
        raise Skipped(f"not judged without a GPU per rank; {detail}")
    if any(ours[n] > AGREEMENT * plain[n] for n in plain) or plain[big] > AGREEMENT * ours[big]:
        raise Failed(detail)
    return detail


def forced(bench: Bench) -> str:
    if bench.rehearsal:
        raise Skipped("Gloo has no algorithms to choose from")
    return run("backend=nccl algo=vendor:algo=Ring,vendor:algo=Tree,proto=LL sizes=4100,4M", bench)


def refusal(bench: Bench) -> str:
    """Hardly any machine has CollNet, so NCCL should refuse, and the run should go on."""
    if bench.rehearsal:
        raise Skipped("Gloo has no algorithms to choose from")
    flags = "backend=nccl algo=ring,vendor:algo=CollnetChain sizes=4100"
    rows = bench.rows(flags, ("ok", "unsupported"))
    return next(f"{row['status']}: {row['note']}" for row in rows if "Collnet" in row["algo"])


def settings(bench: Bench) -> str:
    """What NCCL itself logs must agree with the rows' version, and with their `tuning`."""
    if bench.rehearsal:
        raise Skipped("only NCCL logs its version and settings")
    logged = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(bench.folder / "nccl-%p.log")}
    row, *_ = replace(bench, env=bench.env | logged).rows("backend=nccl algo=ring sizes=4M")
    log = "".join(file.read_text(errors="replace") for file in bench.folder.glob("nccl-*.log"))
    if f"version {row['library'].split()[1]}" not in log:
        raise Failed(f"the rows say {row['library']}, which NCCL's own log does not")
    if "NCCL_GRAPH_REGISTER=" not in row["tuning"]:
        raise Failed(f"the rows do not say whether graphs register buffers: {row['tuning']}")
    return f"{row['library']}, {row['tuning']}"


def new_implementation(bench: Bench) -> str:
    """torch 2.14 has a second implementation of its NCCL backend, the default from 2.15."""
    import torch

    if not hasattr(torch.distributed.distributed_c10d, "ProcessGroupNCCL2"):
        raise Skipped(f"torch {torch.__version__} has only the first")
    bench = replace(bench, env=bench.env | {"TORCH_DIST_USE_NCCL2": "1"})
    return "; ".join([forced(bench), refusal(bench), api("nccl", bench)])


def tune(bench: Bench) -> str:
    if missing := _missing_for_arb():
        raise Skipped(f"`arb tune` needs {', '.join(missing)}")
    if bench.rehearsal:
        raise Skipped("Gloo has no algorithms to choose from")
    flags = f"--backend nccl --ranks {bench.ranks} --sizes 4K,4M --runs 1 -n 6 --out tuned"
    code, out, err = bench.python("-m", "allreduce_bench", "tune", *flags.split())
    if code:
        raise Failed(out + err)
    if "\nexport " in (bench.folder / "tuned/tuning.env").read_text():
        raise Failed("tuning.env sets a variable, which would reach calls that were not measured")
    return ", ".join(sorted(file.name for file in (bench.folder / "tuned").glob("*tun*")))


def _missing_for_arb() -> list[str]:
    return [name for name in ("click", "rich", "pandas") if not importlib.util.find_spec(name)]


def mpi_forced(bench: Bench) -> str:
    """A forced algorithm must not make the CPU reduce device memory."""
    rows = mpi_rows("algo=ring sizes=12", bench)
    if not rows[0]["library"].startswith("Open MPI"):
        raise Skipped(f"this is for Open MPI, not {rows[0]['library']}")
    return mpi("algo=vendor:algo=ring,vendor:algo=recursive_doubling sizes=4100,4M", bench)


def mpi(flags: str, bench: Bench) -> str:
    rows = mpi_rows(flags, bench)
    return f"{len(rows)} cases, {rows[0]['library']}"


def mpi_rows(flags: str, bench: Bench) -> list[dict[str, str]]:
    bench.need_core()
    if not importlib.util.find_spec("mpi4py"):
        raise Skipped("mpi4py is not installed")
    try:
        return bench.rows(f"backend=mpi device=cuda {flags}")
    except Failed as failure:
        last = str(failure).strip().rpartition("\n")[2].removeprefix("arb: ")
        if any(cause in last for cause in ("not CUDA-aware", "no MPI library", "no mpiexec")):
            raise Skipped(f"refused: {last.partition(';')[0]}") from None
        raise


def recovery(bench: Bench) -> str:
    flags = "backend=nccl algo=ring sizes=64K fault=kill:rank=1,at=2 timeout=5s"
    rows = bench.rows(flags, ("recovered",), torchrun=3)
    for row in rows:
        found = row["injection"], row["culprit"], row["survivors"]
        if found != ("wrapped", "rank 1", "2"):
            raise Failed(f"{row['algo']}: injection, culprit and survivors are {found}")
    return f"{len(rows)} cases"


def api(library: str | None, bench: Bench) -> str:
    arguments = ["cpu", library and "gloo"] if bench.rehearsal else ["cuda", library]
    code, out, err = bench.python(HERE / "api.py", *filter(None, arguments), torchrun=bench.ranks)
    if code:
        raise Failed(out + err)
    return out.strip().rpartition("\n")[2]


def torch_backend(bench: Bench) -> str:
    bench.need_core()
    device = "cpu" if bench.rehearsal else "cuda"
    code, out, err = bench.python(HERE / "backend.py", device, torchrun=bench.ranks)
    if code:
        raise Failed(out + err)
    return ""


NCCL = f"backend=nccl {SCHEDULES}"
HALVES = (
    "backend=nccl algo=ring,circulant collective=allreduce,reduce_scatter,allgather sizes=4104,8M"
)
OTHERS = "collective=alltoall,broadcast,reduce,sendrecv,barrier root=1"
OTHER_SCHEDULES = f"backend=nccl {OTHERS} algo=oneshot,auto"
COLLAB = "backend=nccl topo=nvlink algo=collab:share=0.3,chunks=5 sizes=4100,8M op=sum,avg"
PATHS: dict[str, Callable[[Bench], str]] = {
    "nccl": partial(run, f"{NCCL} sizes=0,4,4100,8M no_graphs", graphs=False),
    "nccl-types": partial(run, "backend=nccl algo=ring sizes=4104 dtype=all op=all no_graphs"),
    "nccl-graphs": partial(run, f"{NCCL} sizes=4,4100 mode=isolated,stream", graphs=True),
    "nccl-large": large,
    "nccl-forced": forced,
    "nccl-refusal": refusal,
    "nccl-settings": settings,
    "nccl2": new_implementation,
    "nccl-halves": partial(run, f"{HALVES} op=sum,avg"),
    "nccl-groups": partial(run, f"{HALVES} out_of_place groups=strided:size=2"),
    "nccl-others": partial(run, f"{OTHER_SCHEDULES} sizes=0,4112,8M no_graphs", graphs=False),
    "nccl-others-graphs": partial(run, f"{OTHER_SCHEDULES} sizes=4112 mode=stream", graphs=True),
    "nccl-others-apart": partial(run, f"{OTHER_SCHEDULES} sizes=4112 op=avg out_of_place"),
    "nccl-uneven": uneven,
    "vendor-time": vendor_time,
    "host-path": partial(run, COLLAB, core=True),
    "gloo-cuda": partial(run, "backend=gloo device=cuda algo=ring,tree sizes=0,12,4M"),
    "shm-cuda": partial(run, "device=cuda transport=shm algo=ring,twoshot sizes=12,4M", core=True),
    "staged-others": staged_others,
    "mpi-others": partial(mpi, f"{OTHERS} algo=auto sizes=4112,4M op=avg out_of_place"),
    "mpi-cuda": partial(mpi, "algo=ring,tree sizes=12,4M op=sum,avg"),
    "mpi-forced": mpi_forced,
    "nccl-recovery": recovery,
    "api-nccl": partial(api, "nccl"),
    "api-gloo": partial(api, "gloo"),
    "ddp-hook": partial(api, None),
    "torch-backend": torch_backend,
    "tune": tune,
}


def count_gpus(rehearsal: bool) -> int:
    """Raises Skipped unless this Python can run the paths."""
    if missing := [name for name in ("torch", "numpy") if not importlib.util.find_spec(name)]:
        raise Skipped(f"{sys.executable} lacks {' and '.join(missing)}; put another on the PATH")
    import torch

    if torch.__version__ < "2.6":
        raise Skipped(f"torch {torch.__version__} is too old; arb needs 2.6")
    if not (gpus := torch.cuda.device_count()) and not rehearsal:
        raise Skipped(
            f"no GPU is visible to torch {torch.__version__} in {sys.executable}; "
            "run this on a GPU machine, with a CUDA build of torch first on the PATH"
        )
    print(f"torch {torch.__version__}, {gpus} GPUs")
    return gpus


def prepare(folder: Path, gpus: int, rehearsal: bool) -> Bench:
    package, ignored = folder / "allreduce_bench", shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(HERE.parents[1] / package.name, package, ignore=ignored)
    native, built = package / "runtime/native", False
    if compiler := next(filter(shutil.which, ("cc", "gcc", "clang")), None):
        options = ["-std=c11", "-O3", "-fno-trapping-math", "-shared", "-fPIC", "-o", "_core.so"]
        built = not subprocess.run([compiler, *options, *native.glob("*.c")], cwd=native).returncode
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "PYTHONDONTWRITEBYTECODE": "1",
        "TMPDIR": str(folder),
        "CUDA_CACHE_PATH": str(folder),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    env.setdefault("NCCL_DEBUG", "WARN")  # without it, NCCL keeps most causes to itself
    bench = Bench(folder, env, gpus, built, rehearsal)
    if bench.shares(bench.ranks):
        print("Ranks share a GPU, so NCCL uses sockets: this checks results, not speed.")
    return bench


def attempt(name: str, bench: Bench, sections: dict[str, str]) -> bool:
    began, verdict, detail = time.monotonic(), "stop", "cut short"
    bench.log.clear()
    try:
        verdict, detail = "pass", PATHS[name](bench)
    except Skipped as reason:
        verdict, detail = "skip", str(reason)
    except (Failed, subprocess.TimeoutExpired) as failure:
        verdict, detail = "FAIL", "\n    ".join(["", *str(failure).splitlines()[-60:]])
    finally:
        line = f"{verdict}  {name:18} {time.monotonic() - began:4.0f} s  {detail}".rstrip()
        print(line, flush=True)
        sections["outcomes"] += line + "\n"
        sections[name] = "\n".join(bench.log)
    return verdict != "FAIL"


def main() -> int:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("paths", nargs="*", metavar="PATH", help=", ".join(PATHS))
    parser.add_argument("--rehearse", action="store_true", help="test this script, on the CPU")
    parser.add_argument(
        "--report", type=Path, default="gpu-check.txt", metavar="FILE", help="default: %(default)s"
    )
    asked = parser.parse_args()
    if unknown := [name for name in asked.paths if name not in PATHS]:
        parser.error(f"no path {unknown[0]}; choose from {', '.join(PATHS)}")
    try:
        gpus = count_gpus(asked.rehearse)
    except Skipped as reason:
        print(f"gpu-check: {reason}", file=sys.stderr)
        return 2
    sections = {"machine": report.machine(HERE.parents[1]), "outcomes": ""}
    if asked.rehearse:
        sections["outcomes"] = "A rehearsal on Gloo and the CPU: no GPU code runs.\n"
        print(sections["outcomes"], end="")
    if missing := _missing_for_arb():
        print(f"Not installed: {', '.join(missing)}. Only the path `tune` needs them.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the folder is removed
    with tempfile.TemporaryDirectory(prefix="arb-") as folder:
        bench = prepare(Path(folder), gpus, asked.rehearse)
        try:
            passed = [attempt(name, bench, sections) for name in asked.paths or PATHS]
        finally:
            report.write(asked.report, sections)
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
