"""y = Phi x as a C99 header: `template.h` with a sampler's integers filled in."""

import textwrap
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flcs_shared.codec.layout import BLOCK, ROW_OF, ROWS, WINDOW
from flcs_shared.codec.sampler import FieldSampler

_TEMPLATE = Path(__file__).with_name("template.h")


def to_header(sampler: FieldSampler) -> bytes:
    tables = {
        "colour": sampler.phi.colour,
        "luma": sampler.phi.luma,
        "chroma": sampler.phi.chroma,
        "row_of": np.concatenate([rows.ravel() for rows in ROW_OF]),
        "order": sampler.order,
    }
    values = {name: _initialiser(table) for name, table in tables.items()}
    template = Template(_TEMPLATE.read_text())
    return template.substitute(values, id=sampler.id, rows=ROWS, block=BLOCK, window=WINDOW).encode()


def _initialiser(table: NDArray[Any]) -> str:
    rows = [", ".join(map(str, row)) for row in np.atleast_2d(table).astype(int)]
    if table.ndim == 2:
        rows = [f"{{{row}}}," for row in rows]
    lines = (textwrap.fill(row, 110, initial_indent=" " * 4, subsequent_indent=" " * 4) for row in rows)
    return "\n".join(["{", *lines, "}"])
