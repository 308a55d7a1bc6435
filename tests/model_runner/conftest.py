import pytest

# The largest error in a logprob of a tiny random model, from each back end's number formats.
TOLERANCES = {"torch": 1e-4, "cpu": 5e-3}


@pytest.fixture(params=list(TOLERANCES))
def backend(request):
    return request.param


@pytest.fixture
def tolerance(backend):
    return TOLERANCES[backend]
