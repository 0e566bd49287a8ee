"""The backend passes whatever Gloo passes of torch's own distributed tests."""

import json
import sys
from pathlib import Path

import pytest
from conftest import start

# These assert the backend's name: that it is gloo, or that DDP's log does not call it "custom".
BY_NAME = {"test_get_backend", "test_ddp_logging_data_cpu"}


def outcomes(backend, folder, *names):
    program = [sys.executable, Path(__file__).with_name("torch_suite.py")]
    done = start(backend, 3, *names, cwd=folder, before=program, timeout=800)
    assert done.code == 0, done.err
    return json.loads(done.out)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_torchs_own_tests_pass(tmp_path):
    ours = outcomes("arb", tmp_path)
    failed = {name: why for name, why in ours.items() if why not in ("passed", "skipped")}
    for name in BY_NAME & failed.keys():
        why = failed.pop(name)
        assert "String comparison failed" in why and "'arb'" in why, why
    gloos = outcomes("gloo", tmp_path, *failed) if failed else {}
    assert {name: failed[name] for name, outcome in gloos.items() if outcome == "passed"} == {}
    assert list(ours.values()).count("passed") >= 85
