"""Time `flcs-edge capture --once` from process start until the frame is acknowledged and the process ends.

    python benchmarks/wake.py [IMAGE ...] [--runs 20]

The images are taken in turn. Without any, it uses synthetic 640x480 frames.
"""

import argparse
import compileall
import resource
import statistics
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import flcs_edge
import flcs_shared
from flcs_server.demo import tray
from support.services import Server, run


def child_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=Path)
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args()
    for package in (flcs_edge, flcs_shared):  # As pip does when it installs them.
        compileall.compile_dir(package.__path__[0], quiet=1)
    walls, cpus = [], []
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder, "data")) as server:
        images = cycle(options.images or tray.write_frames(Path(folder, "source"), options.runs + 1))
        common = "--once", "--broker", server.url, "--node", "cam", "--state", Path(folder, "state")
        for number in range(options.runs + 1):
            start, cpu = time.perf_counter(), child_cpu()
            result = run("edge", "capture", "--source", next(images), *common)
            walls.append(time.perf_counter() - start)
            cpus.append(child_cpu() - cpu)
            if result.returncode:
                sys.exit(result.stderr)
            server.wait_until_settled("cam", number + 1)  # The server shares these cores.
    print(f"First run, with a new state folder and a key frame: {walls[0]:.3f} s")
    print(
        f"Next {options.runs} runs: median {statistics.median(walls[1:]):.3f} s, "
        f"slowest {max(walls[1:]):.3f} s, median CPU {statistics.median(cpus[1:]):.3f} s"
    )


if __name__ == "__main__":
    main()
