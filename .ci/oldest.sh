#!/usr/bin/env bash
# A node as `pip install .` gives it, on Raspberry Pi OS Bookworm's numpy and Pillow, passes its tests,
# and the server, on the newest numpy, decodes what it sends.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

.venv/bin/python -m venv "$work/venv"
"$work/venv/bin/pip" install -q . 'numpy==1.24.*' 'Pillow==9.4.*'
"$work/venv/bin/python" - <<'END'
from importlib.util import find_spec

heavy = [name for name in ("torch", "cv2", "onnxruntime", "amqtt") if find_spec(name)]
assert not heavy, f"a node's install pulled in {heavy}"
END
"$work/venv/bin/pip" install -q --no-compile pytest pytest-timeout pytest-xdist hypothesis cryptography
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
"$work/venv/bin/pytest" -q -n 2 tests/shared tests/edge tests/delivery --ignore tests/delivery/test_end_to_end.py
FLCS_NODE_PYTHON=$work/venv/bin/python .venv/bin/pytest -q tests/test_other_node.py
