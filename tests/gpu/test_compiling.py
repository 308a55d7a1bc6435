import json
import os
import subprocess
import sys

import pytest

from model_runner.gpu.tiles import PANEL_TILES, TILES
from tests.conftest import ROOT

COMMON = ("tiles", "llama-8b", "wide heads", "int8", "int4", "experts")
MODELS = {"sm_90": (*COMMON, "fp8", "small heads"), "sm_80": COMMON, "sm_86": ("wide heads, int8",)}


@pytest.mark.parametrize("card", MODELS)
def test_kernels_compile_within_the_shared_memory_limit(card):
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", card, *MODELS[card]]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} >= {"_multiply", "_attend", "_merge_splits", "spread_heads"}
    assert [kernel for kernel in kernels if kernel["spare"] < 0] == []
    if "tiles" in MODELS[card]:
        for name, table in (("_multiply", TILES), ("_multiply_panels", PANEL_TILES)):
            compiled = {tuple(kernel["tile"]) for kernel in kernels if kernel["name"] == name}
            assert compiled == {(tile.rows, tile.columns, tile.depth) for tile in table}
    # Another instruction could take a panel's inputs in another order.
    steps = {step for kernel in kernels if kernel["name"] == "_multiply_panels" for step in kernel["steps"]}
    assert steps == {"sm_90": {"wgmma.mma_async"}, "sm_80": {"mma.sync"}, "sm_86": set()}[card]
