"""A network camera on loopback: RTSP with basic authentication, sending an MPEG-TS file over RTP in TCP."""

import base64
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress

_SDP = "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=-\r\nt=0 0\r\nm=video 0 RTP/AVP 33\r\na=control:video\r\n"
_CHUNK = 7 * 188


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            while request := self.rfile.readline().decode():
                headers = dict(line.decode().strip().split(": ", 1) for line in iter(self._header, b""))
                self._answer(request.split()[0], headers)

    def _header(self):
        return self.rfile.readline().strip()

    def _answer(self, method, headers):
        status, extra, body = "200 OK", "Session: 1", ""
        if headers.get("Authorization") != f"Basic {self.server.token}":
            status, extra = "401 Unauthorized", 'WWW-Authenticate: Basic realm="camera"'
        elif method == "DESCRIBE":
            extra, body = "Content-Type: application/sdp", _SDP
        elif method == "SETUP":
            extra += "\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1"
        head = f"RTSP/1.0 {status}\r\nCSeq: {headers['CSeq']}\r\n{extra}\r\nContent-Length: {len(body)}"
        self.wfile.write(f"{head}\r\n\r\n{body}".encode())
        if method == "PLAY":
            self.server.on_play()
            for number, start in enumerate(range(0, len(self.server.video), _CHUNK)):
                rtp = struct.pack("!BBHII", 0x80, 33, number, number * 900, 1)
                rtp += self.server.video[start : start + _CHUNK]
                self.wfile.write(b"$\0" + struct.pack("!H", len(rtp)) + rtp)


@contextmanager
def rtsp_camera(video, login, on_play=lambda: None):
    """Yields the port. `login` is "user:password"."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        server.daemon_threads = True
        server.video, server.on_play = video, on_play
        server.token = base64.b64encode(login.encode()).decode()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
