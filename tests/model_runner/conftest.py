from importlib.util import find_spec

import pytest
import torch

# The largest error in a logprob of a tiny random model, from each back end's number formats.
TOLERANCES = {"torch": 1e-4, "cpu": 5e-3}
if find_spec("triton"):
    TOLERANCES["triton"] = 0.15 if torch.cuda.is_available() else 0.02  # bfloat16 on a GPU, else float16


@pytest.fixture(params=list(TOLERANCES))
def backend(request):
    return request.param


@pytest.fixture
def tolerance(backend):
    return TOLERANCES[backend]
