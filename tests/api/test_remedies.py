"""A remedy names what its reader can give: a parameter in Python, and a flag in a command."""

import json
from datetime import datetime
from importlib.resources import files

import numpy as np
import pytest

import flcs
from flcs_server.crop import outlines
from flcs_shared.terminal.console import for_terminal

RGB = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: flcs.Encoder().encode(RGB[:9]), "`rgb` is 64x9"),
        (lambda: flcs.Encoder().encode(RGB, max_bytes=3), "Raise `max_bytes`"),
        (lambda: flcs.Encoder().encode(RGB, time=datetime.min), "`time` must be"),
        (lambda: flcs.Encoder().encode(RGB, time=datetime.max), "`time` must be"),
        (lambda: flcs.Archive(5), "`data` must be"),
    ],
)
def test_the_api_names_its_own_parameters(call, remedy):
    with pytest.raises(flcs.FlcsError, match=remedy) as caught:
        call()
    assert "`size`" not in str(caught.value)


def test_a_model_in_place_of_a_sampler_is_refused_with_no_flag():
    (starter,) = files("flcs_model").rglob("*.flcs")
    with pytest.raises(flcs.ModelError, match="flcs-export") as caught:
        flcs.load_sampler(starter)
    assert "--" not in str(caught.value)


def test_an_error_that_gains_a_region_keeps_its_flag(tmp_path):
    path = tmp_path / "regions.json"
    path.write_text(json.dumps({"bed": [[0, 0], [50, 0], [50, 50]]}))
    with pytest.raises(flcs.InputError) as caught:
        outlines.read_polygons(path)
    assert "pixels with --drawn-on." in for_terminal(caught.value)
