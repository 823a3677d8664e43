import shutil
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_in_ci_only_a_skip_for_a_gpu_or_a_variable_passes(tmp_path):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_library.py").write_text("import pytest\npytest.importorskip('no_such_library')")
    reasons = {"tool": "gcc is not installed", "gpu": "needs a GPU", "data": "FLCS_TEST_DATA is not set"}
    cases = [f"def test_{name}(): pytest.skip({reason!r})" for name, reason in reasons.items()]
    (tmp_path / "test_tools.py").write_text("\n".join(["import pytest", *cases]))

    def summary(*options):
        command = [sys.executable, "-m", "pytest", "-o", f"pythonpath={TESTS}", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()[-1]

    assert " 4 skipped in" in summary()
    assert " 1 failed, 2 skipped, 1 error in" in summary("--fail-on-skip", "--continue-on-collection-errors")
