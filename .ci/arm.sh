#!/usr/bin/env bash
# Debian's arm64 Python runs a node under QEMU, and this machine's server must decode what it sends.
# `make test-arm` runs this with a wheel of flcs. It needs qemu-user-static, and installs in a temporary folder.
set -euo pipefail
wheel=$(realpath "$1")
unset PYTHONDONTWRITEBYTECODE # compiling the imports is most of an emulated process's work
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root

mkdir -p "$work"/{lists,cache/archives}/partial "$root"
touch "$work/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$work" -o Dir::State::Lists="$work/lists" -o Dir::State::status="$work/status"
    -o Dir::Cache="$work/cache" -o Acquire::Languages=none)
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
for package in "$work"/cache/archives/*.deb; do
    dpkg-deb -x "$package" "$root"
done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

python=(qemu-aarch64-static -L "$root" "$root/usr/bin/python3")
version=$("${python[@]}" -c 'import sysconfig; print(sysconfig.get_python_version())')
.venv/bin/pip install -q --no-compile --target "$work/site" --only-binary :all: --python-version "$version" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$wheel"

{
    echo '#!/usr/bin/env bash'
    echo "PYTHONPATH=${work@Q}/site exec ${python[*]@Q} \"\$@\""
} >"$work/python"
chmod +x "$work/python"
[ "$("$work/python" -c 'import os; print(os.uname().machine)')" = aarch64 ]
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
FLCS_NODE_PYTHON=$work/python .venv/bin/pytest -q tests/system/test_other_node.py
