"""`flcs-server listen` and `flcs-edge capture` as real processes, and a bad link to put between them."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

from flcs_server.admin.status import fleet_status
from flcs_server.store import Store
from flcs_shared.errors import InputError
from support.brokers import wait_until

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def command(program, *arguments):
    return [sys.executable, "-m", f"flcs_{program}", *map(str, arguments)]


def run(program, *arguments, **environment):
    variables = os.environ | ENVIRONMENT | environment
    result = subprocess.run(
        command(program, *arguments), capture_output=True, text=True, env=variables, timeout=200
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def run_json(program, *arguments):
    return json.loads(run(program, *arguments, "--json").stdout)


class Service:
    """A process that can be killed and started again. Its output collects in `log`."""

    def __init__(self, log, program, *arguments):
        self.log = log
        self._command = command(program, *arguments)
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        assert "Traceback" not in self.output, self.output

    @property
    def output(self):
        return self.log.read_text()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=os.environ | ENVIRONMENT
            )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def wait_for(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return wait_until(found, 120)


class Server(Service):
    """With no `--broker` among the arguments, it runs the embedded broker on a free port.

    It serves the dashboard only if given a `--web-port`. It makes second passes only if not `quick`.
    """

    def __init__(self, data, *arguments, quick=True):
        self.data = data
        arguments += ("--quick",) * quick
        data.parent.mkdir(parents=True, exist_ok=True)
        port = () if "--broker" in arguments else ("--port", 0)
        web = () if "--web-port" in arguments else ("--no-web",)
        super().__init__(
            data.with_suffix(".log"), "server", "listen", "--data", data, *port, *web, *arguments
        )

    @property
    def url(self):
        return self.wait_for(r"Listening on (\S+),")[1]

    @property
    def dashboard(self):
        return self.wait_for(r"The dashboard is at (\S+)/")[1]

    def status(self, node):
        with suppress(InputError), Store(self.data) as store:  # `listen` may not have made it yet.
            return fleet_status(store).nodes.get(node)

    def wait_until_settled(self, node, received, seconds=120):
        def settled():
            status = self.status(node)
            return status and status.received >= received and not status.pending and status

        return wait_until(settled, seconds)


class BadLink:
    """A TCP relay that carries `rate` bytes a second upwards and cuts each connection after `cut_after`."""

    def __init__(self, port, *, rate, cut_after):
        self._port, self._rate, self._cut_after = port, rate, cut_after
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{self._listener.getsockname()[1]}"
        self.cuts = self.carried = 0

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=self._listener.accept()[:1], daemon=True).start()

    def _relay(self, node):
        with node, socket.create_connection(("127.0.0.1", self._port)) as broker, suppress(OSError):
            threading.Thread(target=self._copy, args=(broker, node), daemon=True).start()
            left = self._cut_after
            while left and (data := node.recv(min(left, 256))):
                time.sleep(len(data) / self._rate)
                broker.sendall(data)
                left -= len(data)
                self.carried += len(data)
            self.cuts += not left
            for end in (node, broker):
                end.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _copy(source, target):
        with suppress(OSError):
            while data := source.recv(4096):
                target.sendall(data)
