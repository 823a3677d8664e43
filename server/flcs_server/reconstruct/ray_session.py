"""Joins or starts a Ray cluster, and keeps Ray from contacting any machine outside it.

Turning Ray's usage reports and dashboard off is not enough for that. docs/scaling.md lists what else it does.
"""

import logging
import os
import secrets
import site
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants
from ray.exceptions import RayError

from flcs_server.reconstruct.engine import ClusterError, RayAddress

_CONNECT_S = 5
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",  # A head may otherwise report that reports are off.
    # Despite the name, on Linux too: Ray takes loopback for its own address, and asks for no route to a
    # public one. A client of a real cluster still gets its address from this machine's node.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def connect(address: RayAddress, home: Path) -> None:
    """`home` is a folder for a local cluster's settings. Raises ClusterError."""
    try:
        if address.name == "local":
            start_local(home)
        else:
            if address.head:  # Ray itself would try for minutes.
                socket.create_connection(address.head, _CONNECT_S).close()
            _hush()
            ray.init(address.name, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        ray.shutdown()
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ClusterError(
            f"Cannot join the Ray cluster at {address.name} ({cause}). "
            "Check that this machine is one of its nodes and has its token, or leave --ray out."
        ) from error


def start_local(home: Path, cpus: int | None = None) -> str:
    """Start a cluster on loopback that ends with this process, and join it. Returns its address."""
    _hush()
    home.mkdir(exist_ok=True)
    # Without this file in its home, a head asks the clouds' metadata services which of them it runs on.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ["RAY_AUTH_MODE"] = "token"  # or any user of this machine could run code as this one
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with _variables({"HOME": str(home.resolve()), "PYTHONUSERBASE": site.getuserbase()}):
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # Ray asks a metadata service about any TPU that it finds.
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    return str(ray.get_runtime_context().gcs_address)


def _hush() -> None:
    os.environ.update(_QUIET)  # for the processes that Ray starts
    ray_constants.ENABLE_RAY_CLUSTER = False  # This one read the variable when it imported Ray.


@contextmanager
def _variables(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)
