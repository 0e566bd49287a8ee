"""A training step of a real language model in an unedited script, plain and under `arb exec`."""

import json
import math
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median

from .harness import LIMIT, ROOT, Figure, Finished, Unavailable, effort, finish, succeeded
from .hosts import require_namespaces, run_on_hosts
from .peers import ACCELERATE, environment_with
from .turns import RANK_VARIABLES, torchrun

MODEL = "distilbert/distilgpt2"  # 82 million parameters, so 328 MB of gradients
TOKENS = (16, 128)  # in each rank's batch: the fewer, the more of a step is communication
TRANSFORMERS = (
    *("transformers==5.27.1", "annotated-doc==0.0.7", "annotated-types==0.9.0", "kernels==0.19.3"),
    *("pydantic==2.14.4", "pydantic_core==2.50.5", "regex==2026.12.32", "shellingham==1.5.4"),
    *("tokenizers==0.23.3", "tomlkit==0.15.3", "typer==0.31.1", "typing-inspection==0.4.5"),
)
_SCRIPT = Path(__file__).parent / "programs/train_language_model.py"
_DOWNLOAD = """
import sys, huggingface_hub
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))
"""
_FILES = ("model.safetensors", "*config.json", "tokenizer.json", "vocab.json", "merges.txt")


def measure() -> Iterator[Figure]:
    require_namespaces()
    python = str(environment_with("transformers", *ACCELERATE, *TRANSFORMERS) / "bin/python")
    text, steps = ROOT / "docs/tutorial.md", effort(5, 10)
    script = [str(word) for word in (_SCRIPT, _download(python), text, steps, *TOKENS)]
    yield from _compare("2 ranks of one host", [python, *torchrun(2), *script], _run_here)
    yield from _compare("across 2 hosts", [python, *script], run_on_hosts)


def _download(python: str) -> str:
    """Return the model's folder. It is fetched ahead, since the hosts have no route out."""
    command = [python, "-c", _DOWNLOAD, MODEL, *_FILES]
    done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT)
    if done.returncode:
        raise Unavailable(f"{MODEL} does not download: {done.stderr.strip().splitlines()[-1]}")
    return done.stdout.strip()


def _run_here(command: Sequence[str]) -> Finished:
    return succeeded(finish(command, LIMIT, **RANK_VARIABLES))


def _compare(
    where: str, command: Sequence[str], run: Callable[[Sequence[str]], Finished]
) -> Iterator[Figure]:
    """Run the command as it is and under `arb exec`, and yield the speedup for each batch."""
    on_gloo, on_arb = zip(*(_run_both(command, run) for _ in range(effort(1, 3))))
    for tokens in TOKENS:
        theirs, ours = (
            median(step for launch in launches for step in launch["seconds"][str(tokens)])
            for launches in (on_gloo, on_arb)
        )
        case = f"Speedup of a training step of distilgpt2, {where}, {tokens} tokens a rank"
        value = f"{theirs / ours:.2f}× ({ours * 1e3:.0f} ms against {theirs * 1e3:.0f} ms)"
        yield Figure(case, "measured", value, "", True)


def _run_both(
    command: Sequence[str], run: Callable[[Sequence[str]], Finished]
) -> tuple[dict, dict]:
    """Return what the script prints on Gloo and on arb. Both must have trained alike."""
    plain = run(command)
    replaced = run([command[0], "-m", "allreduce_bench", "exec", "--", *command])
    if "arb: replaced Gloo for 2 ranks" not in replaced.err:
        raise RuntimeError(f"arb did not replace Gloo:\n{replaced.err}")
    on_gloo, on_arb = (json.loads(done.out.splitlines()[-1]) for done in (plain, replaced))
    if not math.isclose(on_gloo["loss"], on_arb["loss"], rel_tol=1e-4):
        raise RuntimeError(f"the last loss is {on_arb['loss']} on arb, {on_gloo['loss']} on Gloo")
    return on_gloo, on_arb
