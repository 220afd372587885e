"""One process for each stand-in device, shared by the tests here, as importing torch takes longer than most of them."""

import pytest
import stand_in


@pytest.fixture(scope="session")
def h100():
    with stand_in.Process(stand_in.H100) as process:
        yield process


@pytest.fixture(scope="session")
def t4():
    with stand_in.Process(stand_in.T4) as process:
        yield process


@pytest.fixture(scope="session")
def mac():
    with stand_in.Process(stand_in.MAC) as process:
        yield process


@pytest.fixture(params=["h100", "t4", "mac"])
def accelerator(request):
    """Each of the three in turn."""
    return request.getfixturevalue(request.param)
