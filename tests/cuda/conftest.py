import sys

import pytest

from executors.cuda import blas, compiler, device
from graph.errors import OptionError
from hybrid import store
from tests.cuda import simulated
from tests.cuda.simulated_blas import open_library
from tests.cuda.simulated_kernels import assemble_with_ir


@pytest.fixture(scope="session")
def simulated_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("simulated")


@pytest.fixture
def counts(simulated_cache):
    """Installs the simulated device, and gives what has been asked of it.

    Builds stay in this process, and in a compile cache of their own, since their PTX carries its IR.
    """
    build = store._build

    def forget():
        device._cupy.cache_clear()
        blas.library.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYBRID_CACHE_DIR", str(simulated_cache))
        patch.setitem(sys.modules, "cupy", simulated.cupy)
        patch.setattr(device, "_gpus", {})
        patch.setattr(blas, "_open", open_library)
        patch.setattr(compiler, "assemble", assemble_with_ir)
        patch.setattr(store, "_build", lambda job, name, is_large, *rest: build(job, name, False, *rest))
        forget()
        simulated.counts.clear()
        yield simulated.counts
        forget()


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
