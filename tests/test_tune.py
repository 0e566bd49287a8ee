"""`arb tune`, from a real race to a program that obeys its files."""

import pytest
import real
from conftest import start
from tuning import checksums

from allreduce_bench.bench.backends.mpi import Mpi
from allreduce_bench.bench.cluster import mpi
from allreduce_bench.specs import parse_spec
from allreduce_bench.studies.tune import trial

SIZE = 512 << 10


@pytest.fixture(autouse=True)
def _open_mpi():
    real.need_open_mpi()


@pytest.mark.slow
def test_tuning_env_changes_what_another_program_runs_on_that_rank_count_only(tmp_path):
    real.need_fabric()
    folder = tmp_path / "it's tuned"
    line = "tune --topo ring --ranks 6 --sizes 512K --algo vendor:algo=ring,ring --runs 2"
    done = start(*line.split(), "--assume-commutative", "--out", folder, cwd=tmp_path)
    assert done.code == 0 and "rules for 6 ranks held" in done.out, done.out + done.err
    for name in ("tuning.env", "tuned.rules"):
        text = " ".join((folder / name).read_text().replace("#", "").split())
        words = [mpi.installed().library, "6 ranks", "emulated network", "WARNING"]
        assert all(each in text for each in words)

    sizes = [SIZE // 2, SIZE]
    plain = checksums(7, sizes)
    tuned = checksums(7, sizes, f'. "{folder}/tuning.env"')
    forcing = "OMPI_MCA_coll_tuned_use_dynamic_rules=1 OMPI_MCA_coll_tuned_allreduce_algorithm=ring"
    ring = checksums(7, sizes, f"export {forcing}")
    assert all(ring[ranks, size] != plain[ranks, size] for ranks in (5, 6, 7) for size in sizes)
    assert tuned == plain | {(6, SIZE): ring[6, SIZE]}

    assert not (folder / "unchecked").exists()
    assert "use that command" in start("run", "--resume", folder, cwd=tmp_path).err
    assert start("tune", "--resume", folder, cwd=tmp_path).code == 0
    assert "export" in (folder / "tuning.env").read_text()

    again = start("tune", "--from", folder, "--out", "safe", cwd=tmp_path)
    assert (
        "ring would gain" in again.out
        and "export" not in (tmp_path / "safe/tuning.env").read_text()
    )
    assert not real.processes_in(tmp_path)


def test_the_trial_passes_an_algorithm_that_keeps_the_order():
    library = Mpi.own(mpi.environment())
    forced = library.resolve(parse_spec("vendor:algo=recursive_doubling"))
    assert trial.objection(Mpi, library, forced, 2) == ""


@pytest.mark.parametrize(
    ("line", "env", "words"),
    [
        ("--backend gloo", {}, "only one algorithm"),
        ("--backend mpi,gloo", {}, "one --backend"),
        ("--fault kill", {}, "healthy ranks"),
        ("--topo ring --topo full", {}, "cannot serve 3 ranks with different"),
        ("--label check-1", {}, "choose another"),
        ("--groups blocks:size=3", {}, "as --ranks"),
        ("--from", {}, "name the runs"),
        ("", {"OMPI_MCA_coll_tuned_allreduce_algorithm": "4"}, "already chooses"),
    ],
)
def test_refusals(line, env, words, arb, monkeypatch, tmp_path):
    if "--topo" in line:
        real.need_fabric()
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    done = arb("tune", "--ranks", 3, *line.split())
    assert done.code == 2 and words in done.err
    assert not list(tmp_path.iterdir())


def test_a_replays_collectives_share_the_files(tmp_path):
    (tmp_path / "calls.txt").write_text("4K allgather\n8K reduce_scatter 3\n")
    line = "tune --ranks 2 --replay calls.txt --runs 1 -n 2 -w 0 --mode stream --csv - --out tuned"
    done = start(*line.split(), "--algo", "vendor:algo=recursive_doubling,ring", cwd=tmp_path)
    raced = {(row["collective"], row["bytes"]) for row in done.rows if ":" in row["algo"]}
    assert raced == {("allgather", "4096"), ("reduce_scatter", "8192")}, done.err
    text = (tmp_path / "tuned/tuning.env").read_text()
    assert "allgather" in text and "reduce_scatter" in text
