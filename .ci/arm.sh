#!/usr/bin/env bash
# Debian's 64-bit and 32-bit ARM Pythons each run a node under QEMU, and this machine's server must decode what
# they send. The first has pip's numpy and Pillow, and the second has apt's, as a Pi does.
# `make test-arm` runs this with a wheel of flcs. It needs qemu-user-static, and installs in a temporary folder.
set -euo pipefail
wheel=$(realpath "$1")
unset PYTHONDONTWRITEBYTECODE # compiling the imports is most of an emulated process's work
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Unpacks PACKAGES under $work/ARCHITECTURE/root, and writes $work/ARCHITECTURE/python, which runs that Python.
# Arguments: ARCHITECTURE EMULATOR TRIPLET PACKAGES...
unpack() {
    local home=$work/$1 root=$work/$1/root
    mkdir -p "$home"/{lists,cache/archives}/partial "$root"
    touch "$home/status"
    local apt=(apt-get -qq -o APT::Architecture="$1" -o APT::Architectures="$1" -o APT::Sandbox::User="$(id -un)"
        -o Dir::State="$home" -o Dir::State::Lists="$home/lists" -o Dir::State::status="$home/status"
        -o Dir::Cache="$home/cache" -o Acquire::Languages=none)
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6 "${@:4}"
    for package in "$home"/cache/archives/*.deb; do
        dpkg-deb -x "$package" "$root"
    done
    [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

    # No package's script has run, so nothing links to BLAS and LAPACK. apt's modules come before pip's.
    local python=("$2" -L "$root" -E "LD_LIBRARY_PATH=$root/usr/lib/$3/blas:$root/usr/lib/$3/lapack"
        -E "PYTHONPATH=$root/usr/lib/python3/dist-packages:$work/site" "$root/usr/bin/python3")
    printf '#!/usr/bin/env bash\nexec %s "$@"\n' "${python[*]@Q}" >"$home/python"
    chmod +x "$home/python"
}

unpack arm64 qemu-aarch64-static aarch64-linux-gnu
unpack armhf qemu-arm-static arm-linux-gnueabihf python3-numpy python3-pil
[ "$("$work/arm64/python" -c 'import os; print(os.uname().machine)')" = aarch64 ]
[ "$("$work/armhf/python" -c 'import sys; print(sys.maxsize.bit_length())')" = 31 ]

# Both use this folder, since all but numpy and Pillow is pure Python.
version=$("$work/arm64/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
.venv/bin/pip install -q --no-compile --target "$work/site" --only-binary :all: --python-version "$version" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$wheel"

export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
for architecture in arm64 armhf; do
    FLCS_NODE_PYTHON=$work/$architecture/python .venv/bin/pytest -q tests/system/test_other_node.py
done
