"""Alerts on simulated fields in simulated weather: false ones, and staged mishaps that are missed.

python benchmarks/weather.py [--seed N]
"""

import argparse
import copy
import sys
from collections import Counter
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from flcs_server.crop import outlines
from flcs_server.crop.regions import Region
from support import mishaps, weather

GRID = [Region(1, name, shape) for name, shape in outlines.grid("", 3, 4).items()]
ONSET, AFTER_ONSET = 18, 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2000)
    days, false, found = list(product(weather.FIELDS, weather.WEATHERS)), 0, Counter[str]()
    for seed, (kind, name) in enumerate(days, parser.parse_args().seed):
        frames = list(weather.day(weather.Field(kind, seed).frame, seed, **weather.WEATHERS[name]))
        bell, box = mishaps.Bell(GRID), mishaps.greenest(frames[ONSET][1], 0.4)
        for time, rgb in frames[:ONSET]:
            bell.see(rgb, time)
        for mishap, expected, change in (
            ("shifted 5%", "moved", lambda rgb: mishaps.shifted(rgb, 0.05)),
            ("turned 20 degrees", "moved", lambda rgb: mishaps.shifted(rgb, 0, 0, 20)),
            ("misted", "covered", mishaps.misted),
            ("a sixth bared", "fall", lambda rgb, box=box: mishaps.bared(rgb, box)),
        ):
            trial = copy.deepcopy(bell)
            for time, rgb in frames[ONSET:][:AFTER_ONSET]:
                trial.see(change(rgb), time)
            raised = [alert.kind.value for alert in trial.raised[len(bell.raised) :]]
            found[mishap] += raised == [expected]
            if raised != [expected]:
                print(f"{kind}, {name}: {mishap} raised {raised}")
        for time, rgb in frames[ONSET:]:
            bell.see(rgb, time)
        for alert in bell.raised:
            false += 1
            print(f"{kind}, {name}: false alert: {alert.message}")
    print(f"{len(days)} days, {false} false alerts. Found: {dict(found)}")


if __name__ == "__main__":
    main()
