"""What is plugged in, for the fake drivers beside this file: the JSON file that FAKE_CAMERAS names."""

import json
import os
import time
from pathlib import Path

import numpy as np

FILE = Path(os.environ["FAKE_CAMERAS"])
SETUP = json.loads(FILE.read_text())


def note(event):
    with FILE.with_suffix(".log").open("a") as log:
        print(event, file=log)


def misbehave():
    if SETUP.get("fault") == "hang":
        FILE.with_suffix(".pid").write_text(f"{os.getpid()}\n")
        time.sleep(600)
    if SETUP.get("fault") == "crash":
        os.kill(os.getpid(), 9)


def exposure(frame):
    """Like a real sensor after a pause: steady but far too dark at first, then climbing, then right."""
    if SETUP.get("fault") == "flicker":
        time.sleep(0.005)
        return 0.5 + 0.5 * (frame % 2)
    return float(np.interp(frame, (17, 28), (0.2, 1.0)))


def picture(size, view, gains):
    """R, G, B. A green field whose left tenth is red. `view` is the visible part of its width."""
    width, height = size
    across = np.linspace(*view, width)[:, None]
    row = np.where(across < 0.1, (200, 40, 20), (60, 160, 100)) * np.asarray(gains) * SETUP.get("light", 1)
    return np.tile(row.round().clip(0, 255).astype(np.uint8), (height, 1, 1))
