"""A few seconds of `tests/checks/soak.py`."""

import pytest

from tests.checks.soak import GRAPHS, SERVICES, soak


@pytest.mark.parametrize("names", [GRAPHS, ["silero"]], ids=["graphs", "silero"])
async def test_many_clients_with_cancellations_and_bad_requests_get_no_wrong_answer(names):
    tally, _ = await soak({name: SERVICES[name] for name in names}, seconds=2, clients=64, cases=16)
    assert min(tally["answered"], tally["refused"], tally["cancelled"]) > 0
    assert {label.split()[0] for label in tally} >= set(names)
