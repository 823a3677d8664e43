import pytest

from support.wire import Card, Depot


@pytest.fixture
def depot(tmp_path):
    return Depot(tmp_path / "data")


@pytest.fixture
def card(tmp_path):
    return Card(tmp_path / "state")
