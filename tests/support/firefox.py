"""Debian's Firefox, driven by WebDriver BiDi. Playwright needs commands that the ESR release lacks."""

import json
import re
import subprocess
from contextlib import contextmanager

from websockets.sync.client import connect

from support.brokers import wait_until


class Tab:
    """Clicks and keys are real input. `errors` collects what the page's scripts throw."""

    def __init__(self, socket):
        self._socket, self._sent, self.errors = socket, 0, []
        self._call("session.new", capabilities={})
        self._call("session.subscribe", events=["log.entryAdded"])
        self._context = self._call("browsingContext.create", type="tab")["context"]
        self._call(
            "browsingContext.setViewport", context=self._context, viewport={"width": 1280, "height": 800}
        )

    def _call(self, method, **params):
        self._sent += 1
        self._socket.send(json.dumps({"id": self._sent, "method": method, "params": params}))
        while (answer := json.loads(self._socket.recv(120))).get("id") != self._sent:
            if answer["params"].get("type") == "javascript":
                self.errors.append(answer["params"]["text"])
        assert answer["type"] == "success", answer
        return answer["result"]

    def open(self, url):
        self._call("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, script):
        expression, target = (
            f"(async () => JSON.stringify(await ({script}) ?? null))()",
            {"context": self._context},
        )
        answer = self._call("script.evaluate", expression=expression, target=target, awaitPromise=True)
        assert answer["type"] == "success", answer
        return json.loads(answer["result"]["value"])

    def read(self, selector, what="innerText"):
        """Waits until the element is there and `what` of it is not empty."""
        return wait_until(lambda: self.evaluate(f"document.querySelector({selector!r})?.{what}"), 90)

    def expect(self, selector, words, what="innerText"):
        wait_until(lambda: words in self.read(selector, what), 90)

    def click(self, selector, x=0.5, y=0.5):
        """At fractions of the element, once it shows."""
        self.read(selector, "offsetWidth")
        self.evaluate(f"document.querySelector({selector!r}).scrollIntoView({{block: 'nearest'}})")
        box = self.read(selector, "getBoundingClientRect()")
        at = {"x": round(box["x"] + x * box["width"]), "y": round(box["y"] + y * box["height"])}
        press = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._act("pointer", [{"type": "pointerMove", **at}, *press])

    def type(self, keys):
        self._act("key", [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")])

    def _act(self, kind, actions):
        source = {"type": kind, "id": kind, "actions": actions}
        self._call("input.performActions", context=self._context, actions=[source])


@contextmanager
def firefox(program, profile):
    log = profile / "log"
    command = [program, "--headless", "--profile", profile, "--remote-debugging-port", "0"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            address = wait_until(lambda: re.search(r"listening on (ws://\S+)", log.read_text()), 120)[1]
            with connect(f"{address}/session", proxy=None, open_timeout=120) as socket:
                yield (tab := Tab(socket))
            assert tab.errors == []
        finally:
            process.kill()
