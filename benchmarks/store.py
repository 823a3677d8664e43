"""Time `status` and the store's queries on a large store, filled through ingest with empty frames.

python benchmarks/store.py [--nodes 200] [--frames 1000000]
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from flcs_server.ingest import Ingest
from flcs_server.store import Store
from flcs_shared.packet import Packet, frame_kind
from support.services import run

START, STEP, BATCH = 1_600_000_000, 900, 25


def timed(label: str, work: Callable[[], object]) -> None:
    start = time.perf_counter()
    work()
    print(f"{label}: {(time.perf_counter() - start) * 1000:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--frames", type=int, default=1_000_000)
    options = parser.parse_args()
    each = options.frames // options.nodes
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder), create=True) as store:
        ingest = Ingest(store)
        for first in range(0, each, BATCH):
            numbers = range(first, min(first + BATCH, each))
            packets = [
                Packet(frame_kind(n % 256 == 0), 1, n, START + n * STEP, b"").to_bytes() for n in numbers
            ]
            ingest.handle({f"node-{node}": packets for node in range(options.nodes)})
        print(f"{store.path.stat().st_size / (each * options.nodes):.0f} B a frame beside its body")
        middle = START + each // 2 * STEP
        timed("flcs-server status --json", lambda: run("server", "status", "--json", "--data", folder))
        timed("One node's day", lambda: list(store.frames("node-0", since=middle, until=middle + 86_400)))
        timed(f"One node's {each} frames", lambda: list(store.frames("node-0")))


if __name__ == "__main__":
    main()
