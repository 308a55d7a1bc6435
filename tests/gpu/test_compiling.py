import json
import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.parametrize(
    "arguments",
    [("sm_90", "llama-8b", "wide heads"), ("sm_80", "llama-8b", "wide heads"), ("sm_86", "wide heads")],
    ids=lambda arguments: arguments[0],
)
def test_kernels_compile_within_the_shared_memory_limit(arguments):
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert {name for name, _, _ in kernels} >= {"_multiply", "_attend", "_merge_splits", "add_and_norm"}
    assert [(name, used) for name, used, limit in kernels if used > limit] == []
