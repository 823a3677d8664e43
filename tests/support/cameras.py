"""Fake cameras for the process that takes a frame."""

import json
import os
from pathlib import Path

import pytest


class Cameras:
    def __init__(self, file):
        self._file = file
        self.pid_file = file.with_suffix(".pid")
        self.plug()

    def plug(self, **setup):
        """See the modules in fake_drivers/ for the keys."""
        self._file.write_text(json.dumps(setup))

    def events(self):
        return self._file.with_suffix(".log").read_text().splitlines()


@pytest.fixture
def cameras(tmp_path, monkeypatch):
    """Child processes of this test get fakes for picamera2 and cv2."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("fake_drivers")), prepend=os.pathsep)
    monkeypatch.setenv("FAKE_CAMERAS", str(tmp_path / "cameras.json"))
    return Cameras(tmp_path / "cameras.json")
