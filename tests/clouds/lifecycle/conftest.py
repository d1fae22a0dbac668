import pytest

from tests.clouds.lifecycle import kinds


@pytest.fixture(params=kinds.PARKING)
def cloud(request):
    """Each simulated cloud that can park. A module that needs none of that has `EVERY_CLOUD`."""
    return kinds.simulator(request, request.param)
