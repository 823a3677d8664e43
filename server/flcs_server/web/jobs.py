"""Work that can take long or load the model. Each job is a process that writes to its standard output.

So the dashboard stays quick beside it, and gets its memory back.
"""

import io
import json
import os
import signal
import sys
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from PIL import Image

from flcs_server.children import python_command
from flcs_server.exports import stills, video
from flcs_server.reconstruct.images import Images
from flcs_server.store import Store
from flcs_server.times import Span
from flcs_shared.terminal import console


def command(job: str, data: Path, *arguments: Any) -> list[str]:
    return python_command("flcs_server.web.jobs", job, str(data), json.dumps(arguments))


def rebuild(store: Store) -> Generator[bytes, None, None]:
    """For each frame id on standard input, a line with a length and then a PNG, which is empty on failure."""
    with closing(Images(store)) as images:
        for line in sys.stdin:
            rgb, png = images.get(store.frames.select("f.id = ?", int(line))[0]), io.BytesIO()
            if rgb is not None:
                Image.fromarray(rgb).save(png, "PNG", compress_level=1)
            yield b"%d\n%b" % (png.tell(), png.getvalue())


def frames(store: Store, node: str, span: Span, nights: bool, layout: str) -> Generator[bytes, None, None]:
    return stills.zipped(store, node, Span(*span), layout=stills.Layout(layout), nights=nights)


def timelapse(store: Store, node: str, span: Span, nights: bool, fps: int) -> Generator[bytes, None, None]:
    return video.mp4(store, node, Span(*span), fps=fps, nights=nights)


def _run(job: str, data: str, arguments: str) -> None:
    os.nice(0 if job == "rebuild" else 10)  # Somebody is looking at the screen for a rebuilt frame.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # With nobody left to read, there is nothing to say.
    work: dict[str, Any] = {"rebuild": rebuild, "frames": frames, "timelapse": timelapse}
    with Store(Path(data)) as store:
        for chunk in work[job](store, *json.loads(arguments)):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    console.run(lambda: _run(*sys.argv[1:]))
