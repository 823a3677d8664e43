import os

import pytest

from support.services import run


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ImportError", "ValueError", "OSError"])
def test_an_extra_that_does_not_load_shows_its_own_error(tmp_path, monkeypatch, kind):
    (tmp_path / "onnxruntime.py").write_text(f"raise {kind}('built for another numpy')")
    (tmp_path / "site.onnx").write_bytes(b"\x08\x09")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    options = "--source", tmp_path, "--spool", tmp_path, "--state", tmp_path / "state", "--once"
    result = run("edge", "capture", "--sampler", tmp_path / "site.onnx", *options)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: onnxruntime does not load ({kind}: built for another numpy)")
