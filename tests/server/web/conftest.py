import shutil

import httpx
import pytest

from flcs_server.web.process import Dashboard, Web
from support.archives import stocked, work_off


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    """Nodes `east` and `west`, each with 60 reconstructed frames an hour apart. Copy it before writing."""
    data = tmp_path_factory.mktemp("archive")
    with stocked(data, ["east", "west"], 60, (96, 72)).store as store:
        work_off(store)
        store.db.execute("UPDATE sites SET utc_offset = 0")
    return data


@pytest.fixture(scope="module")
def data(archive, tmp_path_factory):
    return shutil.copytree(archive, tmp_path_factory.mktemp("web") / "data")


@pytest.fixture(scope="module")
def served(data):
    with Dashboard(data, Web(port=0)) as dashboard:
        yield dashboard


@pytest.fixture(scope="module")
def web(served):
    with httpx.Client(base_url=served.url, timeout=120) as client:
        yield client
