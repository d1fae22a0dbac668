import pytest

from gpunode.clouds.lifecycle import first_login
from tests.support.market import Market


@pytest.fixture
def market(clock, monkeypatch, request):
    monkeypatch.setattr("httpx._transports.default.create_ssl_context", lambda **options: None)
    clouds, logins = {}, {}
    for name in ("hyperstack", "lambda", "runpod", "vast"):
        clouds[name] = request.getfixturevalue({"lambda": "lambda_cloud"}.get(name, name))
        logins[name] = first_login._try  # each fixture has put its own there
    monkeypatch.setattr(
        first_login, "_try", lambda address, order: logins[order.provider](address, order)
    )
    return Market(clouds)
