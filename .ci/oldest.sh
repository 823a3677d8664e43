#!/usr/bin/env bash
# A node as `pip install .` gives it, on Raspberry Pi OS Bookworm's numpy and Pillow, passes its tests,
# and the server, on the newest numpy, decodes what it sends. `make test-oldest` runs this with a wheel of flcs.
set -euo pipefail
wheel=$(realpath "$1")
unset PYTHONDONTWRITEBYTECODE
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

.venv/bin/python -m venv --without-pip "$work/venv"
.venv/bin/pip --python "$work/venv/bin/python" install -q --no-compile "$wheel" 'numpy==1.24.*' 'Pillow==9.4.*' \
    pytest pytest-timeout hypothesis
"$work/venv/bin/python" - <<'END'
from importlib.util import find_spec

heavy = [name for name in ("torch", "cv2", "onnxruntime", "amqtt") if find_spec(name)]
assert not heavy, f"a node's install pulled in {heavy}"
END
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
# The codec's tests are in the first two. The other delivery tests do not reach numpy or Pillow in the node.
"$work/venv/bin/pytest" -q tests/shared tests/edge tests/system/delivery/test_capture.py
FLCS_NODE_PYTHON=$work/venv/bin/python .venv/bin/pytest -q tests/system/test_other_node.py
