from functools import partial

import pytest

import hybrid
from tests.runtime.support import ORACLE


@pytest.fixture(params=["native", "host"])
def options(request):
    return ORACLE if request.param == "host" else {}


@pytest.fixture
def load(options):
    """`hybrid.load`, once as users have it and once with no native code or rewrites."""
    return partial(hybrid.load, **options)
