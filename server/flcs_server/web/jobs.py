"""An export of pictures, in a process that writes it to its standard output.

It can take long and load the model. So the dashboard stays quick beside it, and gets its memory back.
"""

import json
import os
import signal
import sys
from collections.abc import Callable, Generator
from pathlib import Path

from flcs_server.exports import stills, video
from flcs_server.store import Store
from flcs_server.times import Span
from flcs_shared.terminal import console

JOBS: dict[str, Callable[..., Generator[bytes, None, None]]] = {
    "frames": stills.zipped,
    "timelapse": video.mp4,
}


def _run(job: str, data: str, node: str, span: Span, options: dict[str, object]) -> None:
    os.nice(10)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # With nobody left to read, there is nothing to say.
    with Store(Path(data)) as store:
        for chunk in JOBS[job](store, node, Span(*span), **options):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    console.run(lambda: _run(*json.loads(sys.argv[1])))
