import pytest

from support.paper import small_model


@pytest.fixture(scope="session")
def paper_model():
    return small_model()
