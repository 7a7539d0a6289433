import pytest

from executors.cuda import device
from graph.errors import OptionError
from tests.cuda import simulated


@pytest.fixture(scope="session")
def simulated_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("simulated")


@pytest.fixture
def counts(simulated_cache):
    """Installs the simulated device, and gives what has been asked of it."""
    with simulated.installed(simulated_cache):
        simulated.counts.clear()
        yield simulated.counts


@pytest.fixture
def hardware():
    try:
        device.count()
    except OptionError as error:
        pytest.skip(str(error))
    return device.gpu(0).cupy


@pytest.fixture(params=["simulated", pytest.param("hardware", marks=pytest.mark.gpu)])
def cupy(request):
    """Runs a test on the simulated device, and on a GPU if there is one."""
    if request.param == "hardware":
        return request.getfixturevalue("hardware")
    request.getfixturevalue("counts")
    return simulated.cupy
