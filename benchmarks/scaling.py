"""The CPU time that reconstruction takes a frame for a large fleet, and the nodes that this allows.

Every node sends a site's frames, a frame each in turn, and there are more nodes than the worker keeps in
memory. The first round, of key frames, is not timed. Linux only.
"""

import os
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from sites import parser, site_folders

from flcs_model.load import load_model
from flcs_server.reconstruct.images import DEFAULT_CAP
from flcs_server.worker.loop import Worker
from flcs_shared.codec.encoder import Encoder, pack_frame
from flcs_shared.images.files import list_images, read_frame
from support.ray_cluster import Cluster
from support.wire import NOON, Depot

INTERVAL_S = 900


def cpu_seconds(pids: list[int]) -> float:
    ticks = 0
    for pid in pids:
        with suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--nodes", type=int, default=40)
    arguments.add_argument("--rounds", type=int, default=2)
    arguments.add_argument("--ray", type=int, default=0, metavar="WORKERS")
    arguments.add_argument("--no-images", action="store_true")
    options = arguments.parse_args()
    model = load_model(options.model)
    site, encoder = next(iter(site_folders(options).values())), Encoder(model.sampler)
    with ExitStack() as stack:
        depot = Depot(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "data")
        depot.store.models.add(model)
        depot.store.db.execute("PRAGMA synchronous = NORMAL")  # as in `listen`
        cluster = stack.enter_context(Cluster(options.ray)) if options.ray else None
        os.environ.update(cluster.variables if cluster else {})
        cap = 0 if options.no_images else DEFAULT_CAP
        worker, rounds = Worker(depot.store, image_cap=cap, ray=cluster and cluster.address), []

        def clocks() -> tuple[float, ...]:
            return time.monotonic(), time.process_time(), cpu_seconds(cluster.processes() if cluster else [])

        for n, path in enumerate(list_images(site / "test")[: options.rounds + 1]):
            rgb = read_frame(path, options.size)
            packet = pack_frame(encoder, rgb, stream=1, sequence=n, time=NOON + n * INTERVAL_S).to_bytes()
            depot.ingest.handle({f"node-{number}": [packet] for number in range(options.nodes)})
            before = clocks()
            while worker.step():
                pass
            rounds.append([end - start for start, end in zip(before, clocks(), strict=True)])
        assert all(node.reconstructed == node.received for node in depot.store.nodes.all())
    wall, here, there = (
        sum(column) / (options.rounds * options.nodes) for column in zip(*rounds[1:], strict=True)
    )
    print(f"A frame: {1000 * here:.0f} ms of CPU in the server, {1000 * there:.0f} ms in the cluster.")
    print(f"One core of the server serves {INTERVAL_S / here:,.0f} nodes at a frame every {INTERVAL_S} s.")
    print(f"By the clock: {1 / wall:.1f} frames a second, or {INTERVAL_S / wall:,.0f} nodes.")


if __name__ == "__main__":
    main()
