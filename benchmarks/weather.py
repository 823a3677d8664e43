"""Alerts on simulated fields in simulated weather: false ones, and staged mishaps that are missed.

python benchmarks/weather.py [--seed N]
"""

import argparse
import sys
from collections import Counter
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from flcs_server.crop import outlines
from flcs_server.crop.regions import Region
from support import mishaps, weather

GRID = [Region(1, name, shape) for name, shape in outlines.grid("", 3, 4).items()]
ONSET = 18


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2000)
    days, false, found = list(product(weather.FIELDS, weather.WEATHERS)), 0, Counter[str]()
    for seed, (kind, name) in enumerate(days, parser.parse_args().seed):
        frames = list(weather.day(weather.Field(kind, seed).frame, seed, **weather.WEATHERS[name]))
        alerts, results = mishaps.trials(frames, [ONSET], GRID)
        false += len(alerts)
        found.update(mishap for mishap, _, seen in results if seen)
        for alert in alerts:
            print(f"{kind}, {name}: false alert: {alert.message}")
        if missed := [mishap for mishap, _, seen in results if not seen]:
            print(f"{kind}, {name}: missed {missed}")
    print(f"{len(days)} days, {false} false alerts. Found: {dict(found)}")


if __name__ == "__main__":
    main()
