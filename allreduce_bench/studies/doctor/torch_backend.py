"""This check of `arb doctor` builds arb's backend for torch.distributed, and then tries it.

It also serves to build the backend in advance, for example in a container image.
"""

from dataclasses import replace

from allreduce_bench.runtime.api import torch_build
from allreduce_bench.studies.doctor import host
from allreduce_bench.studies.doctor.trials import CHILD, Checkup, Trials

# The user's values of these variables are cleared. They may hold relative paths, which do not exist
# in the trial's temporary folder, or name a file that the trial must not overwrite.
_DEFAULTS = dict.fromkeys(["ARB_ALGO", "ARB_PLUGINS", "ARB_STATS"], "")
_SUMS = [[3.0, 30.0], [3.0, 30.0]]  # what each of the two ranks must get


def build_and_try(trials: Trials) -> Checkup:
    """Build arb's torch backend unless it is cached, and try an allreduce on two ranks.

    If the backend cannot be built, programs still work, because Gloo runs their calls. So plain
    `arb doctor` only warns. But if the user named this check, it fails, so that the build of a
    container image stops.
    """
    if host.core(trials).status != "ok" and not trials.are_named:
        return Checkup("absent", "the torch backend needs arb's C core", "see `arb doctor core`")
    env = {**_DEFAULTS, "ARB_CACHE": str(torch_build.cache_folder().absolute())}
    patient = replace(trials, seconds=trials.seconds + torch_build.LONGEST_BUILD)
    ending = patient.run([*CHILD, "build_torch_backend"], env)
    if not ending.answers:
        return Checkup("failed", ending.reason, "see `arb doctor gloo`")
    build = ending.answers[0]
    if "cause" in build:
        text = f"Gloo would run every call: {build['cause']}"
        return Checkup("failed" if trials.are_named else "warning", text, build["fix"])

    ending = trials.run([*CHILD, "torch_allreduce"], env)
    fix = f"fix gloo and shm first; if they work, delete {build['file']}"
    if ending.code != 0:
        return Checkup("failed", ending.reason, fix)
    if (sums := [answer["sum"] for answer in ending.answers]) != _SUMS:
        return Checkup("failed", f"the ranks' sums are {sums}, and should be {_SUMS}", fix)
    return Checkup("ok", f"2 ranks, torch {build['torch']}; the build is {build['file']}")
