#!/bin/sh
# Installs or upgrades a node on Raspberry Pi OS (Bookworm or later) and starts it. Settings and frames are kept.
set -eu

usage() {
    cat <<END
Usage: sudo $0 [--usb] [--timer] [ENROLMENT_FILE]
  --usb           also install OpenCV and PyAV, for a USB or RTSP camera or a video file
  --timer         run for each frame from a timer, not all the time
  ENROLMENT_FILE  from 'flcs-server enroll'; leave it out to upgrade, or to prepare a card for cloning
END
}

fail() {
    echo "Error: $1" >&2
    exit 1
}

checkout=$(cd "$(dirname "$0")/.." && pwd)
packages="python3-venv python3-numpy python3-pil"
unit=flcs-edge.service
enrolment=
if systemctl --quiet is-enabled flcs-edge-once.timer 2>/dev/null; then
    unit=flcs-edge-once.timer
fi
for argument; do
    case $argument in
        --usb) packages="$packages python3-opencv python3-av" ;;
        --timer) unit=flcs-edge-once.timer ;;
        -h | --help) usage && exit ;;
        -*) usage >&2 && exit 2 ;;
        *) enrolment=$argument ;;
    esac
done
[ -z "$enrolment" ] || [ -f "$enrolment" ] || fail "there is no file $enrolment."
[ "$(id -u)" = 0 ] || fail "run this with sudo."
umask 022

# numpy, Pillow, picamera2 and OpenCV all come from apt, where they are built against each other.
# pip finds them already there and leaves them alone.
apt-get update
if apt-cache show python3-picamera2 >/dev/null 2>&1; then
    packages="$packages python3-picamera2"
else
    echo "This system has no picamera2, so ribbon cameras will not work." >&2
fi
# shellcheck disable=SC2086
apt-get install --yes --no-install-recommends $packages
/usr/bin/python3 -m venv --system-site-packages /opt/flcs
/opt/flcs/bin/pip install "$checkout"
ln -sf /opt/flcs/bin/flcs-edge /usr/local/bin/flcs-edge

id flcs >/dev/null 2>&1 || useradd --system --home-dir /var/lib/flcs --shell /usr/sbin/nologin flcs
for group in video dialout spi gpio i2c; do # The units name them, and do not start if one is missing.
    groupadd --system --force "$group"
    usermod --append --groups "$group" flcs
done
install -d -o flcs -g flcs -m 700 /var/lib/flcs
# A modem's driver deletes what it has sent, so it runs as root or in the group flcs.
[ -e /var/spool/flcs ] || install -d -o flcs -g flcs -m 770 /var/spool/flcs
install -d /etc/flcs
[ -e /etc/flcs/node.toml ] || install -o flcs -g flcs -m 600 "$checkout/deploy/node.toml" /etc/flcs/node.toml
# Not in /etc, where an upgrade would overwrite what `systemctl edit --full` has saved.
install -d /usr/local/lib/systemd/system
install -m 644 "$checkout"/deploy/systemd/flcs-edge* /usr/local/lib/systemd/system/

if [ -n "$enrolment" ]; then
    copy=$(mktemp)
    trap 'rm -f "$copy"' EXIT
    install -o flcs -m 600 -- "$enrolment" "$copy"
    (cd / && runuser -u flcs -- /opt/flcs/bin/flcs-edge join --config /etc/flcs/node.toml "$copy" >/dev/null)
    echo "Joined. Delete $enrolment, since it holds the node's password."
fi

systemctl daemon-reload
systemctl --quiet disable flcs-edge.service flcs-edge-once.timer
systemctl enable "$unit"
systemctl restart "$unit"
echo "Started $unit. Check it with: sudo -u flcs flcs-edge doctor --config /etc/flcs/node.toml"
