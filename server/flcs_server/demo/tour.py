"""The demo's last step: its dashboard, in a browser."""

import os
import sys
import threading
import webbrowser
from contextlib import suppress

from flcs_server.demo.loopback import NODE, Loopback
from flcs_server.web.process import Dashboard


def stay(system: Loopback, dashboard: Dashboard) -> None:
    """Until Ctrl-C."""
    url = f"{dashboard.url}nodes/{NODE}"
    print(f"The dashboard: {url}\nCtrl-C ends the demo and deletes its frames.", flush=True)
    # With no desktop, Python would start a text browser in this terminal.
    if sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys():
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
    with suppress(KeyboardInterrupt):
        system.wait_until(lambda: False)
