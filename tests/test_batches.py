"""What validation finds that single calls on small numbers cannot show."""

import numpy as np
import pytest
import real

from allreduce_bench.bench.measure import validation
from allreduce_bench.bench.measure.inputs import OVERFLOW, Inputs
from allreduce_bench.bench.measure.series import OTHER_OVERFLOW
from allreduce_bench.bench.measure.worker import Worker
from allreduce_bench.bench.vendors.gloo_calls import GlooCalls
from allreduce_bench.runtime.buffers import Buffer
from allreduce_bench.runtime.collective import Direct

FORKED = {"ARB_START_METHOD": "fork"}


def break_second_calls():
    """Make `vendor` repeat its last result in any call that does not follow a barrier."""
    vendor, time, results = GlooCalls.vendor, Worker.time, []

    def stale(self, operands, reduction):
        right = vendor(self, operands, reduction)

        def call():
            right()
            results.append(operands.output.data[:8].copy())
            operands.output.data[:8] = results[0]

        return Direct(operands, call)

    def timed(self, command):
        results.clear()
        return time(self, command)

    GlooCalls.vendor, Worker.time = stale, timed


@pytest.mark.parametrize("flags", ["--sizes 4K --mode stream", "--replay calls.txt"])
def test_a_result_that_leaks_into_the_next_call_is_wrong(flags, tmp_path):
    (tmp_path / "calls.txt").write_text("4K\n1K allgather\n2K reduce_scatter\n")
    line = f"--ranks 2 --no-emulate -n 2 -w 0 {flags}"
    done = real.run(line, tmp_path, env=FORKED, before=break_second_calls)
    rows = real.by_algo(done)
    assert (rows["vendor"]["status"], rows["ring"]["status"]) == ("wrong", "ok"), done.err
    assert "in call 2 of" in rows["vendor"]["note"]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_the_overflow_pattern_tells_wrapping_from_saturating(dtype):
    inputs, buffers = Inputs(OVERFLOW, dtype, "sum", 999, 3, 0), []
    for rank in range(3):
        buffers.append(Buffer.allocate(999))
        inputs.fill(buffers[-1], rank)
    total = sum(each.data.view(dtype).astype(int) for each in buffers)

    def wrong(values):
        result = Buffer(values.astype(dtype).view(np.uint8))
        return validation.inspect(inputs, range(3), result, inputs.blocks).wrong

    saturated = total.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert wrong(total) == 0
    assert wrong(saturated) == np.count_nonzero(saturated != total.astype(dtype)) > 200


def test_a_library_that_saturates_gets_a_note(tmp_path):
    def saturate():
        vendor = GlooCalls.vendor

        def saturating(self, operands, reduction):
            def call():
                given = [each.view(np.int8) for each in self.transport.allgather(data)]
                data.view(np.int8)[:] = np.sum(given, axis=0, dtype=int).clip(-128, 127)

            data = operands.output.data
            return Direct(operands, call) if data.size > 1024 else vendor(self, operands, reduction)

        GlooCalls.vendor = saturating

    line = "--ranks 2 --no-emulate -n 2 -w 0 --dtype int8 --sizes 1K,2K"
    done = real.run(line, tmp_path, env=FORKED, before=saturate)
    assert [row["status"] for row in done.rows] == ["ok"] * 4, done.err
    noted = [(row["algo"], row["bytes"]) for row in done.rows if OTHER_OVERFLOW in row["note"]]
    assert noted == [("vendor", "2048")]
