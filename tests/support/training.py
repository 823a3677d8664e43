"""`flcs-server train` on the CPU's clock, so that a busy machine gets as far as an idle one."""

import os
import subprocess
import sys

from support.services import ENVIRONMENT

_PROGRAM = "import time; time.monotonic = time.process_time; from flcs_server.cli import main; main()"


def train(*arguments):
    command = [sys.executable, "-c", _PROGRAM, "train", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT)
