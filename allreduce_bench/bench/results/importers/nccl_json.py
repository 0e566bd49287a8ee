"""This module imports the JSON file that nccl-tests writes with `-J`."""

import json
import math
import re
from pathlib import PurePosixPath
from typing import Any

from allreduce_bench.bench.results.importers import nccl_run
from allreduce_bench.bench.results.importers.log import Log
from allreduce_bench.bench.results.importers.nccl_run import NcclResult, NcclRun, NcclTiming
from allreduce_bench.bench.results.row import Row

_PLACEMENTS = {"out_of_place": "out-of-place", "in_place": "in-place"}


def read(log: Log) -> list[Row] | None:
    """Return the rows of an nccl-tests JSON file, or None if the JSON has no `results`."""
    try:
        document = json.loads(log.text)
    except json.JSONDecodeError as error:
        raise log.error(f"not JSON: {error.msg}; was the run cut short?", error.lineno) from None
    if "results" not in document:
        return None
    place = "config"
    try:
        run = _run(document)
        for index, entry in enumerate(document["results"]):
            place = f"results[{index}]"
            run.results.append(_result(entry))
            run.cpu_time |= any("cpu_time" in (entry.get(key) or ()) for key in _PLACEMENTS)
    except KeyError as error:
        raise log.error(f"{place} lacks {error}, which nccl-tests writes") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise log.error(f"{place} is not in the format of nccl-tests: {error}") from None
    if not all(agreed := nccl_run.agreeing(run.results, run.cpu_time)):
        raise log.error(f"results[{agreed.index(False)}]: its time, alg_bw and bus_bw disagree")
    return nccl_run.rows(run, log)


def _run(document: dict[str, Any]) -> NcclRun:
    """Return the run's settings and devices, without its results."""
    config = document.get("config") or {}
    program = re.match(r"(\w+)_perf", PurePosixPath((document.get("args") or [""])[0]).name)
    version = document.get("nccl_version")
    devices = config.get("devices") or document.get("devices") or []
    return NcclRun(
        program=program[1] if program else "",
        library=nccl_run.library(int(version)) if version else "",
        iterations=int(config.get("iterations") or 0) or None,
        blocking=config.get("blocking_collectives") in (True, "true"),
        out_of_bounds=bool(int((document.get("out_of_bounds") or {}).get("count") or 0)),
        devices={
            int(device.get("rank", index)): (
                int(device.get("group", 0)),
                str(device.get("hostname") or ""),
                str(device.get("device_info") or "").strip(),
            )
            for index, device in enumerate(devices)
        },
    )


def _result(entry: dict[str, Any]) -> NcclResult:
    timings = {name: _timing(entry[key]) for key, name in _PLACEMENTS.items() if entry.get(key)}
    if not timings:
        raise KeyError("out_of_place")
    size, count = int(_amount(entry["size"])), int(_amount(entry["count"]))
    dtype, op = str(entry["type"]).strip(), str(entry["redop"]).strip()
    return NcclResult(size, count, dtype, op, int(entry.get("root", -1)), timings)


def _timing(entry: dict[str, Any]) -> NcclTiming:
    time = _amount(entry["cpu_time" if "cpu_time" in entry else "time"])
    wrong = None if entry.get("nwrong") is None else _amount(entry["nwrong"])
    return NcclTiming(time, _amount(entry["alg_bw"]), _amount(entry["bus_bw"]), wrong)


def _amount(value: Any) -> float:
    """Return `value` as a float. Raise ValueError if it is negative or not finite."""
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{value} is negative or not finite")
    return float(value)
