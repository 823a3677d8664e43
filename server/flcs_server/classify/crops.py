"""Pictures of a node's regions, cut as the labeller cuts them, for a person to sort into classes."""

import re
from pathlib import Path
from urllib.parse import quote

import numpy as np

from flcs_server.crop import history, regions
from flcs_server.reconstruct.images import Images, image_name
from flcs_server.store import Store
from flcs_server.times import ALWAYS, Span
from flcs_shared.errors import InputError
from flcs_shared.images.files import write_png
from flcs_shared.storage.files import filling
from flcs_shared.terminal.console import progress


def write_crops(store: Store, node: str, out: Path, count: int, span: Span = ALWAYS) -> int:
    """A folder for each region, with up to `count` frames spread over the daylight in `span`.

    Returns the number of pictures.
    """
    lit = [frame for _, frame, *_ in history.in_daylight(store, (store.nodes.id(node), 0), span)]
    if not lit:
        raise InputError(f"{node} has no reconstructed frames in daylight in that span of time.")
    places, written = regions.of_node(store, node) or [regions.WHOLE], 0
    images = Images(store)
    with filling(out):
        for at in progress(np.linspace(0, len(lit) - 1, min(count, len(lit))).round().astype(int), "Cutting"):
            frame = store.frames[lit[at]]
            rgb = images.get(frame)
            for place in places:
                if rgb is not None and (cut := place.shape.cut(rgb)).size:
                    name = re.sub(
                        r"[^\w -]", lambda odd: quote(odd[0], safe="").replace(".", "%2E"), place.name
                    )
                    folder = out / (name or "frame")
                    folder.mkdir(exist_ok=True)
                    write_png(folder / f"{folder.name}_{image_name(frame)}", cut)
                    written += 1
    return written
