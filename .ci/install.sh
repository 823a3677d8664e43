#!/usr/bin/env bash
# Outside the checkout, a node installed from a git URL and a server installed from the wheel run their main jobs.
# `make test-install` runs this with a wheel of flcs. The server borrows its libraries from .venv.
set -euo pipefail
wheel=$(realpath "$1")
unset PYTHONDONTWRITEBYTECODE PYTHONPATH
checkout=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

libraries() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
for part in node server; do
    "$checkout/.venv/bin/python" -m venv --without-pip $part
done
"$checkout/.venv/bin/pip" --python node/bin/python install -q --no-compile "git+file://$checkout"
"$checkout/.venv/bin/pip" --python server/bin/python install -q --no-compile --no-deps "$wheel"
libraries "$checkout/.venv" >"$(libraries server)/borrowed.pth"

server/bin/flcs-server demo --frames 2 --size 160x120 --no-dashboard
server/bin/python -c 'import pathlib, flcs_server.demo.tray as s; s.write_frames(pathlib.Path("in"), 2)'
node/bin/flcs-edge encode in --out packets
server/bin/flcs-server decode packets --out frames
server/bin/flcs-export --out node.h
[ "$(find frames -name '*.png' | wc -l)" = 2 ]
