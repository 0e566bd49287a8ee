"""Flags that several commands share. Values stay text until `load_options` reads them."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from allreduce_bench.bench.backends.registry import BACKENDS
from allreduce_bench.collectives import COLLECTIVES
from allreduce_bench.studies.options import PARAMETERS
from allreduce_bench.studies.reliability import DEFAULT_TRIALS, MAX_TRIALS

F = TypeVar("F", bound=Callable[..., Any])

# Long names must not be prefixes of torchrun's own options, which its parser would reject.
FLAGS: dict[str, tuple[str, str | None, str]] = {
    "algo": ("", "SPEC", "Algorithms, repeated or comma-separated, or 'all'. See `arb list`."),
    "topo": ("", "SPEC|FILE", "A built-in topology, or a file that describes one. [default: full]"),
    "ranks": ("", "N", "Ranks: 8, 4,8 or 8..64K. [default: the launcher's or the topology's]"),
    "backend": ("", "NAME", f"{', '.join(BACKENDS)}. [default: what suits the machine]"),
    "device": ("", "NAME", "Where buffers live: cpu or cuda. [default: cuda for nccl, else cpu]"),
    "transport": ("", "NAME", "How schedules move bytes: p2p, shm, tcp or shm+tcp. [default: p2p]"),
    "emulate": ("", "RATE", "Emulate the topology; RATE is its fastest link's, as 100mbit."),
    "no-emulate": ("", None, "Run on loopback, without enforcing the topology."),
    "no-graphs": ("", None, "Launch NCCL calls from Python, not from a CUDA graph."),
    "sizes": ("", "BYTES", "Bytes in the vector: 8,1K,4M or 8..64M[:FACTOR]. [default: 8..64M:4]"),
    "minbytes": ("-b", "BYTES", "First size, as in nccl-tests."),
    "maxbytes": ("-e", "BYTES", "Last size."),
    "stepfactor": ("-f", "N", "Factor between sizes."),
    "iters": ("-n", "N", "Timed samples. [default: 6 or more, until ±2% or one second]"),
    "warmup": ("-w", "N", "Untimed calls before them."),
    "dtype": ("-d", "TYPE", "float16/32/64, bfloat16, int8/32/64, uint8, all. [default: float32]"),
    "op": ("-o", "OP", "sum, prod, min, max, avg or all. [default: sum]"),
    "collective": ("", "NAME", f"{', '.join(COLLECTIVES)} or all. [default: allreduce]"),
    "root": ("", "RANK", "The root of a broadcast or a reduce: 3, 0,4 or 0..7. [default: 0]"),
    "distance": ("", "N", "How many ranks further on a sendrecv sends, or 'half'. [default: 1]"),
    "matrix": (
        "",
        "FILE",
        "For an alltoall, a square table: row i says what rank i sends to each.",
    ),
    "out-of-place": ("", None, "Put the result in a second buffer, and leave the input as it is."),
    "size-classes": ("", None, "Run the torch backend's plans: one for each class of sizes."),
    "groups": ("", "SPEC", "Call in groups at once: blocks:size=K, strided:size=K, host or rail."),
    "duration": ("", "TIME", "Soak: let the whole run last this long, as 20s, 10m or 1h."),
    "replay": ("", "FILE", "Run the calls of a torch profiler trace, or of a list of sizes."),
    "mode": ("", "MODE", "isolated (a barrier before each call) or stream. [default: isolated]"),
    "runs": ("", "N", "Independent launches to pool. [default: 1]"),
    "fault": (
        "",
        "SPEC",
        "Inject a fault; several act together, and a range such as factor=2..8 sweeps.",
    ),
    "recover": ("", None, "Survive faults, injected or not."),
    "no-replan": ("", None, "Keep the healthy plan after a slow link or a late rank."),
    "timeout": ("", "TIME", "How long a wait may last beyond three healthy calls. [default: 10s]"),
    "within": ("", "RATIO", "Exit 1 if a case takes over RATIO × its bound at the largest size."),
    "plugin": ("", "FILE", "Load algorithms from a Python file."),
    "config": ("", "FILE", "TOML with the flags as keys; lists sweep; flags override it."),
    "out": ("", "DIR", "The run folder. [default: arb-results/<run>]"),
    "csv": ("", "FILE", "Also write the rows here; '-' puts them alone on stdout."),
    "trace": ("", "FILE", "Write one more call of each case as a timeline for Perfetto."),
    "explain": ("", None, "Show what each case's critical path is spent on; --trace does too."),
    "label": ("", "TEXT", "A name for the rows."),
    "seed": ("", "N", "The seed of all randomness. [default: 0]"),
}
TRACING = ("trace", "explain")
_REPEATED = {"algo", "topo", "sizes", "fault", "plugin", "groups", "collective", *PARAMETERS}

trials_flag = click.option(
    "--trials",
    type=click.IntRange(1, MAX_TRIALS),
    metavar="N",
    help=f"Draws of the random faults. [default: {DEFAULT_TRIALS} for count=A..B, else 1]",
)


def flags(*names: str) -> Callable[[F], F]:
    """Return a decorator that adds the named flags of `FLAGS` to a command, or by default all."""

    def decorate(function: F) -> F:
        for name in reversed(names or tuple(FLAGS)):
            short, metavar, text = FLAGS[name]
            function = click.option(
                *filter(None, [short, f"--{name}"]),
                metavar=metavar,
                # With is_flag=False, click would let the user leave out the option's value.
                is_flag=None if metavar else True,
                multiple=name in _REPEATED,
                help=text,
            )(function)
        return function

    return decorate


class LaunchedCommand(click.Command):
    """A command that mpirun or torchrun may start on every rank.

    A usage error is printed by one rank, and not by all of them.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            from allreduce_bench.studies.launched import refuse

            ctx.exit(refuse(error.format_message()))
