"""This is the entry point of the child process that `allreduce_bench.run` starts."""

import sys
from pathlib import Path

from allreduce_bench.frames.process import serve

if __name__ == "__main__":
    serve(Path(sys.argv[1]), parent=int(sys.argv[2]))
