"""The start of the process that `process.py` runs a study in."""

import sys
from pathlib import Path

from allreduce_bench.frames.process import serve

if __name__ == "__main__":
    serve(Path(sys.argv[1]), parent=int(sys.argv[2]))
