"""`arb report --topo` and `--within`: how far results are from what the hardware allows."""

from pathlib import Path

import pytest
from made_up import row, save
from real import run
from test_topology_files import matrix

GIB = 1 << 30
RING_US = 1.5 * GIB / 10e3  # four ranks, each with one port of 10 GB/s


def logged(time, size=GIB, **columns):
    return row("vendor", time, **{"source": "imported", "topo": "", "bytes": size} | columns)


def report(arb, rows, flags):
    done = arb("report", save("a.csv", rows), *flags.split())
    done.out = done.out if "--csv" in flags else " ".join(done.out.split())
    return done


def test_only_rows_that_the_topology_describes_and_that_lack_a_bound_get_one(arb):
    rows = [
        logged(1e6),
        logged(1e6, collective="allgather"),
        logged(1e6, ranks=2),
        logged(1e6, label="own", bound_us=7.0),
        logged(1e6, ranks=None),
        logged(1e6, fault="kill:rank=1", survivors=3),
        logged(1e6, groups="blocks:size=2"),
    ]
    done = report(arb, rows, "--topo full:link=10 --csv -")
    bounds = [float(each["bound_us"] or 0) for each in done.rows]
    assert bounds == pytest.approx([RING_US, RING_US / 2, GIB / 10e3, 7, 0, 0, 0])
    assert done.err.count("no bound for 1 row") == 3 and "--ranks" in done.err


def test_every_collective_is_held_against_its_own_bound(arb):
    crossings = {"alltoall": 1 / 2, "broadcast": 1 / 3, "reduce": 1 / 3}
    rows = [logged(GIB / 1e3, ranks=8, collective=name) for name in crossings]
    rows.append(logged(30, 0, ranks=8, collective="barrier"))
    done = report(arb, rows, "--topo hypercube:link=1 --collective all --csv -")
    bounds = {each["collective"]: float(each["bound_us"] or 0) * 1e3 / GIB for each in done.rows}
    assert bounds == pytest.approx(crossings | {"barrier": 0})
    for ratio, code in ((3.1, 0), (2.9, 1)):
        done = report(arb, rows, f"--topo hypercube:link=1 --collective all --within {ratio}")
        assert done.code == code and "vendor reaches 50%" in done.out


@pytest.mark.parametrize(
    ("over", "words"),
    [
        (1.25, "1.25 8.00 10.0 vendor reaches 80% of the bandwidth"),
        (0.8, "Either the library reduces in its switches, and then it reaches 83%"),
        (0.5, "by more than reducing in switches could explain"),
    ],
)
def test_the_verdict_says_what_the_bound_assumes(arb, over, words):
    out = report(arb, [logged(50, 8), logged(over * RING_US)], "--topo full:link=10").out
    assert words in out and "as with NVLS or SHARP, the limit is 15.0 GB/s" in out
    assert ("×bound is below 1" in out) == (over < 1) and "latency may be" not in out


def test_switches_that_reduce_already_or_no_switches_need_no_caveat(arb):
    for topo in ("switch:link=10", "ring:link=10"):
        out = report(arb, [logged(1e6)], f"--topo {topo}").out
        assert "vendor reaches" in out and "SHARP" not in out


def test_a_log_is_held_against_a_repeated_server(arb):
    Path("box.txt").write_text(matrix(8, lambda a, b: "NV18"))
    rows = [logged(1e4, ranks=32, hosts=4)]
    done = report(arb, rows, "--topo box.txt:servers=4,nic=25 --html p.html")
    # Four servers, with 8 × 25 GB/s each, must send every byte 2 × 3 times between them.
    assert f"{6 * GIB / 800e6:.2f} ms" in done.out and "nvlink=20,pcie=12 is assumed" in done.out
    assert "Against the lower bound" in Path("p.html").read_text().partition('id="plots"')[0]
    for topo, words in [
        ("box.txt:servers=2", "it has 16 ranks, but 32"),
        ("rail:servers=2", "they ran on 4 hosts, but"),
        ("box.txt:servers=4 --json box.txt", "name another file"),
    ]:
        done = report(arb, rows, f"--topo {topo}")
        assert done.code == 2 and words in done.err


@pytest.mark.parametrize(
    ("more", "ratio", "code", "words"),
    [
        ([], "1.3", 0, "passed: at worst, vendor at 1G takes 1.25 times its bound"),
        ([logged(RING_US / 2, label="b")], "1.3", 0, "0.5 times its bound, so the test may be too"),
        ([], "1.2x", 1, "failed: vendor at 1G takes 1.25 times"),
        ([logged(RING_US, GIB // 2, label="b")], "1.3", 1, "vendor (b) at 512M takes 2 times"),
        ([logged(1, 16, status="wrong")], "1.3", 1, "vendor at 16 is wrong"),
        ([logged(1, 2 * GIB, status="unsupported")], "1.2", 1, "at 1G"),
        ([logged(1, ranks=None)], "1.3", 2, "has no bound"),
        ([], "nan", 2, "not a ratio"),
    ],
)
def test_within_judges_each_setting_at_its_largest_size(arb, more, ratio, code, words):
    rows = [logged(50, 8), logged(1.25 * RING_US), *more]
    done = report(arb, rows, f"--topo full:link=10 --within {ratio}")
    assert done.code == code and words in done.err


def test_within_judges_a_simulation(arb):
    line = ["sim", "--topo", "hypercube", "--sizes", "8,64M", "--within", "1.1", "--algo"]
    assert arb(*line, "hring").code == 0
    done = arb(*line, "hring,ring")
    assert done.code == 1 and done.err.count("failed") == 1 and ": ring at 64M" in done.err


def test_within_judges_a_run_and_refuses_one_that_has_no_bound(tmp_path):
    # No machine sums 4K in a nanosecond, which is what these links allow.
    line = "--ranks 2 --sizes 4K -n 2 --within 1.5"
    done = run(f"{line} --topo full:link=4000 --no-emulate", tmp_path)
    assert done.code == 1 and "--within 1.5 failed: ring at 4K" in done.err
    assert {each["status"] for each in done.rows} == {"ok"}
    done = run(line, tmp_path)
    assert done.code == 2 and "--within needs a bound" in done.err
