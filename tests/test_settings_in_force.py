"""Whatever changes a library's behaviour must keep rows apart, wherever it was set."""

import fake_cuda
import pytest
import real

from allreduce_bench.bench.launch.local import Local
from allreduce_bench.bench.vendors import mpi, mpich, nccl
from allreduce_bench.plan.registry import Registry
from allreduce_bench.studies.options import load_options
from allreduce_bench.studies.run.launch_plan import plan_launches


def planned_row(**flags):
    options = load_options({"ranks": "2", "sizes": "8", "no_emulate": True} | flags)
    (launch_plan,) = plan_launches(options, Registry.load(), Local())
    return launch_plan.cases[0].row


def test_open_mpis_files_count_as_its_variables_do(tmp_path, monkeypatch):
    real.need_open_mpi()
    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text(
        "# btl_sm_eager_limit = 1\n"
        "coll_tuned_use_dynamic_rules=1\n"
        "  coll_tuned_allreduce_algorithm = ring \n"
        "btl_sm_eager_limit = 8192\n"
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OMPI_MCA_btl_sm_eager_limit", "2048")
    assert {
        "OMPI_MCA_btl_sm_eager_limit=2048",
        "OMPI_MCA_coll_tuned_allreduce_algorithm=ring",
        "OMPI_MCA_coll_tuned_use_dynamic_rules=1",
    } <= set(planned_row(backend="mpi").tuning.split())


def test_ucxs_files_count_in_the_order_in_which_ucx_reads_them(tmp_path, monkeypatch):
    real.need_open_mpi()
    for folder, names in {"home": "ABCD", "named": "BCD", "here": "CD"}.items():
        (tmp_path / folder).mkdir()
        lines = ["[A section]", "CPU model=Grace", *(f"UCX_{name} = {folder}" for name in names)]
        (tmp_path / folder / "ucx.conf").write_text("\n".join(lines))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("UCX_CONFIG_DIR", str(tmp_path / "named"))
    monkeypatch.setenv("UCX_D", "variable")
    monkeypatch.chdir(tmp_path / "here")
    tuning = planned_row(backend="mpi").tuning
    assert "UCX_A=home UCX_B=named UCX_C=here UCX_D=variable" in tuning and "Grace" not in tuning


def test_mpichs_file_yields_to_the_environment_unless_it_forces(tmp_path, monkeypatch):
    monkeypatch.setattr(mpich, "_CONFIG", tmp_path / "mpich.conf")
    monkeypatch.setattr(mpi, "_UCX_FOLDER", tmp_path)
    name = "MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM"
    (tmp_path / "mpich.conf").write_text(f"{name}=ring\nA=file\nB:force=file\n")
    library = mpich.Mpich("MPICH", {"A": "own", "B": "own"})
    assert library.settings() == {name: "ring", "A": "own", "B": "file"}
    assert library.forcing_variables() == [name]


def test_nccls_files_and_torchs_allocator_count_on_a_gpu(tmp_path, monkeypatch):
    fake_cuda.install(monkeypatch.setattr)
    (tmp_path / "site.conf").write_text("NCCL_ALGO=Ring\nNCCL_PROTO=LL\nNCCL_DEBUG=INFO\n")
    (tmp_path / "own.conf").write_text("NCCL_ALGO=Tree\n")
    monkeypatch.setattr(nccl, "_CONFIG", tmp_path / "site.conf")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "own.conf"))
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert [each for each in planned_row(backend="nccl").tuning.split() if "FILE" not in each] == [
        "NCCL_ALGO=Tree",
        "NCCL_GRAPH_REGISTER=0",
        "NCCL_PROTO=LL",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    ]
    assert "PYTORCH" in planned_row(backend="gloo", device="cuda").tuning
    assert "PYTORCH" not in planned_row(backend="gloo", device="cpu").tuning


@pytest.mark.parametrize(("ranks", "machine"), [("4", "Fake"), ("5", "Fake, shared by 2 ranks")])
def test_a_shared_gpu_is_another_machine(ranks, machine, monkeypatch):
    fake_cuda.install(monkeypatch.setattr)
    assert planned_row(backend="gloo", device="cuda", ranks=ranks).machine == machine
