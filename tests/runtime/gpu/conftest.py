import pytest

from tests.runtime.gpu.processes import DRIVERS


@pytest.fixture(params=DRIVERS)
def driver(request):
    """The environment that selects each driver."""
    if request.param == "dawn":
        request.getfixturevalue("dawn_device")
    return DRIVERS[request.param]
