"""Twenty nodes, half of them `--once`, steered by one command through real processes and each broker.

python benchmarks/steering.py WORK [NODES] [OLD_FLCS_EDGE]

OLD_FLCS_EDGE is the `flcs-edge` program of an earlier release, which then runs one node more.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from flcs_server.demo import tray
from flcs_server.ingest import steering
from flcs_server.store import Store
from support.brokers import Mosquitto, wait_until
from support.services import Server, Service, run


def steer(work, count, old, *broker):
    image = tray.write_frames(work / "source", 4, (96, 96))[0]
    names = [f"cam{number}" for number in range(count)]
    awake, asleep = names[::2], names[1::2]
    with Server(work / "data", "--workers", 1, *broker) as server, ExitStack() as running:

        def capture(name, *more):
            return ["capture", "--node", name, "--state", work / name, "--broker", server.url, *more]

        def wake():
            for name in asleep:
                assert run("edge", *capture(name, "--once", "--source", image)).returncode == 0
            if old:
                own = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
                subprocess.run([old, *capture("old", "--once", "--source", image)], check=True, env=own)

        for name in awake:
            options = capture(name, "--source", image.parent, "--interval", 10_000)
            running.enter_context(Service(work / f"{name}.log", "edge", *options))
        wake()
        with Store(server.data) as store:
            wait_until(lambda: all(steering.settings(store, name).release for name in names), 300)
            run("server", "configure", "--all", "--set", "size=64x64", "--data", server.data)
            start = time.monotonic()
            wait_until(lambda: all(steering.settings(store, name).state == "applied" for name in awake))
            print(f"  {len(awake)} running nodes had applied it after {time.monotonic() - start:.1f} s.")
            wake()
            wait_until(lambda: all(steering.settings(store, name).state == "applied" for name in asleep))
            print(f"  {len(asleep)} sleeping nodes had applied it after one wake.")
            if old:
                state, frames = steering.settings(store, "old").state, store.nodes.named("old").received
                print(f"  The old node sent {frames} frames in 2 wakes, and shows as: {state}.")


def main(work, count="20", old=None):
    print("The embedded broker:")
    steer(Path(work) / "embedded", int(count), old)
    print("Mosquitto:")
    with Mosquitto(Path(work) / "broker") as broker:
        steer(Path(work) / "mosquitto", int(count), old, "--broker", broker.url)


if __name__ == "__main__":
    main(*sys.argv[1:])
