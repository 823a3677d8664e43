import pytest

from flcs_server.bench import report
from flcs_server.bench.compare import Point, Results, at_equal_bytes, at_psnr, byte_ratio, compare
from flcs_server.bench.report import load_results
from flcs_shared.errors import InputError


def curve(psnrs, scale=1.0, doubling_db=3.0):
    """Bytes are 1,000 * scale at 31 dB."""
    return [
        Point(i, 1000 * scale * 2 ** ((db - 31) / doubling_db), db, db + 2, db - 1, db / 40, 0, 0, 1, 1)
        for i, db in enumerate(psnrs)
    ]


WIDE = (28, 30, 32, 34)


def test_ratio_is_the_mean_log_ratio_over_the_range():
    found = byte_ratio(curve(WIDE), curve((27, 29.5, 31, 36), scale=2, doubling_db=2))
    assert (found.low, found.high, found.overlap) == (29, 33, "full")
    assert found.ratio == pytest.approx(2)
    assert found.worst == pytest.approx(2 * 2 ** (-2 / 2 + 2 / 3), rel=0.01)


def test_nothing_is_extrapolated():
    part = byte_ratio(curve(WIDE), curve((31, 35), scale=3))
    assert (part.low, part.high, part.overlap) == (31, 33, "partial")
    outside = byte_ratio(curve((36, 40)), curve((34, 39), scale=3))
    assert (outside.low, outside.high, outside.overlap) == (36, 39, "outside")
    assert outside.ratio == pytest.approx(3)
    assert byte_ratio(curve(WIDE), curve((35, 39))) is None
    assert at_psnr(curve(WIDE), 35, "bytes") is None


def test_a_wasteful_setting_does_not_count_against_a_codec():
    peer = [*curve(WIDE, scale=2), *curve([31], scale=9)]
    assert byte_ratio(curve(WIDE), peer).ratio == pytest.approx(2)


def test_equal_bytes():
    found = at_equal_bytes(curve(WIDE), curve(WIDE, scale=2))
    assert (found.plant_psnr, found.ssim) == pytest.approx((3, 3 / 40))
    assert at_equal_bytes(curve(WIDE), curve(WIDE, scale=100)) is None


def test_report_and_its_json(tmp_path):
    curves = {
        "flcs": curve(WIDE),
        "jpeg": curve((30, 34), 6),
        "x264": curve(WIDE, 2),
        "x265": curve(WIDE, 1.5),
    }
    results = Results(4, 64, 64, "abc", curves=curves)
    assert compare(results).best_video == "x265"
    text = report.render(results)
    assert "6.00x" in text
    assert "30.0-33.0 dB (only part of 29-33 dB)" in text
    (tmp_path / "r.json").write_text(report.to_json(results))
    assert load_results(tmp_path / "r.json") == results


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 1, "curves": {"a": [{"b": 1}]}}'])
def test_other_json_is_refused(tmp_path, text):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(InputError, match="not the JSON of a benchmark"):
        load_results(tmp_path / "r.json")
