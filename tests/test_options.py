import argparse

import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench import units
from allreduce_bench.commands.run import command
from allreduce_bench.errors import InputError
from allreduce_bench.specs import Spec, parse_specs
from allreduce_bench.studies.options import load_options

WORD = st.from_regex(r"[a-z][a-z0-9]{0,5}", fullmatch=True)
VALUES = st.dictionaries(WORD, st.from_regex(r"[A-Za-z0-9./:-]{1,6}", fullmatch=True), max_size=3)


@given(st.lists(st.builds(Spec, WORD, VALUES.map(lambda d: tuple(d.items()))), min_size=1))
def test_specs_read_back(specs):
    assert parse_specs(",".join(map(str, specs))) == specs


@given(st.text("ab1:=,. -eKM", max_size=10))
def test_parsers_give_a_value_or_a_message(text):
    for parse in (parse_specs, units.parse_series, units.parse_time, units.parse_rate):
        try:
            assert parse(text) is not None
        except InputError as error:
            assert str(error)


@given(st.integers(0, units.MAX_SIZE))
def test_sizes_read_back(size):
    assert units.parse_size(units.format_size(size)) == size


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ({"sizes": ["8, 1k,4MiB,1.5KB"]}, (8, 1024, 4 << 20, 1536)),
        ({"sizes": ["8..128:4"]}, (8, 32, 128)),
        ({"sizes": ["0..4"]}, (0, 1, 2, 4)),
        ({"minbytes": "1K", "maxbytes": "5k", "stepfactor": "2"}, (1024, 2048, 4096)),
    ],
)
def test_sizes(flags, sizes):
    assert load_options(flags).sizes == sizes


def test_lists_in_a_config_sweep_and_flags_override_it(tmp_path):
    path = tmp_path / "job.toml"
    text = 'Algo = ["ring", "hring:width=2"]\nd = ["float", "half"]\nranks = [2, 4]\nn = 7\n'
    text += 'fault = ["kill:rank=1", ["kill:rank=0", "cut:link=0-1"]]\nsizes = [8, "1K"]\n'
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    options = load_options({"config": path, "ranks": "3", "maxbytes": "16"})
    assert [(p.ranks, p.dtype, len(p.fault)) for p in options.points] == [
        (3, dtype, faults) for dtype in ("float32", "float16") for faults in (1, 2)
    ]
    assert (options.iters, options.sizes, len(options.algo)) == (7, (8, 16), 2)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda p: p.name)
def test_example_configs_load(path):
    assert load_options({"config": path}).algo


def test_every_flag_passes_through_torchrun():
    from torch.distributed.run import get_args_parser

    parser: argparse.ArgumentParser = get_args_parser()
    for name in (name for parameter in command.params for name in parameter.opts):
        arguments = ["run", name, "1"]
        parsed = parser.parse_args(["-m", "allreduce_bench", *arguments])
        assert parsed.training_script_args == arguments


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--algo rign", "did you mean ring?"),
        ("--algo hring:widht=2", "did you mean width?"),
        ("--algo hring:width=two", "'two' is not a whole number"),
        ("--algo rail --topo hypercube --no-emulate", "rail cannot run"),
        ("--topo hypercube:dim=3 --ranks 6", "6"),
        ("--sizes 512G", "use sizes up to"),
        ("-b 1M -e 1K", "above its end"),
        ("-b 8 -e 1K -f 1", "factor of 1"),
        ("--sizes 8 -b 8", "keep one"),
        ("--sizes 4x", "not a size"),
        ("--dtype float8", "choose from"),
        ("--ranks 0", "outside the limits"),
        ("--ranks 5000", "above the limit"),
        ("--timeout 5", "give a unit"),
        ("--emulate 100", "100mbit"),
        ("--emulate 1gbit --no-emulate", "contradict"),
        ("--emulate 1gbit --transport shm", "cannot emulate"),
        ("--fault kill:rank=99", "no such rank"),
        ("--fault kill:rank=1 --mode stream", "--mode isolated"),
        ("--backend nccl --device cpu", "nccl does not take --device cpu"),
        ("--plugin missing.py", "missing.py"),
        ("--config missing.toml", "missing.toml"),
        ("--resume nowhere", "not a folder that `arb run` wrote"),
        ("--csv /dev/null/rows.csv", "/dev/null"),
        ("--frobnicate", "No such option"),
    ],
)
def test_bad_input_is_one_message_and_leaves_nothing(arb, tmp_path, line, cause):
    done = arb("run", *line.split())
    assert (done.code, done.out, done.err.count("\n")) == (2, "", 1), done.err
    assert cause in done.err
    assert not list(tmp_path.iterdir())
