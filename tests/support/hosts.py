"""Machines to run commands on: each a network namespace with a home folder, cut off from all others."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from support.brokers import wait_until
from support.services import ENVIRONMENT, command


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


class Host:
    def __init__(self, name, home):
        self.name, self.home = f"flcs-{name}-{os.getpid()}", home / name
        self.home.mkdir(exist_ok=True)
        self.log = self.home / "log"

    def __enter__(self):
        if os.geteuid() != 0 or not shutil.which("ip"):
            pytest.skip("network namespaces need root and iproute2")
        if subprocess.run(["ip", "netns", "add", self.name]).returncode:
            pytest.skip("this machine does not allow network namespaces")
        ip(f"-n {self.name} link set lo up")
        return self

    def __exit__(self, *_):
        ip(f"netns delete {self.name}")

    def inside(self, arguments, cwd=None):
        variables = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
        return {
            "args": ["ip", "netns", "exec", self.name, *arguments],
            "env": variables | ENVIRONMENT | {"HOME": str(self.home)},
            "cwd": cwd or self.home,
        }

    def run(self, program, *arguments, expect=0):
        result = subprocess.run(**self.inside(command(program, *arguments)), capture_output=True, text=True)
        assert result.returncode == expect, result.stderr
        return result.stdout + result.stderr

    @contextmanager
    def serving(self, arguments, cwd=None):
        with self.log.open("ab") as log:
            process = subprocess.Popen(**self.inside(arguments, cwd), stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def wait_for(self, text, count=1):
        wait_until(lambda: self.log.read_text().count(text) >= count)
