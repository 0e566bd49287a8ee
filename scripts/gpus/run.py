"""`arb run` without its command line and table, which need click and rich: KEY=VALUE flags."""

import sys

from allreduce_bench.bench.launch.allocation import Allocation
from allreduce_bench.errors import guard
from allreduce_bench.studies.launched import start
from allreduce_bench.studies.options import Options, load_options
from allreduce_bench.studies.run.job import run


def measure(options: Options, allocation: Allocation) -> int:
    return run(options, allocation).exit_code


if __name__ == "__main__":
    pairs = (argument.partition("=") for argument in sys.argv[1:])
    flags = {key: value or True for key, _, value in pairs}
    sys.exit(guard(lambda: start(lambda: load_options(flags), measure)))
