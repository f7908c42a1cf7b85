"""A client that holds one connection open, and the checks that such tests share."""

import contextlib
import http.client
import json
import socket

from harness import HANG_S, KEY, Client, request, wait_for

HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}


class Line(Client, contextlib.AbstractContextManager):
    """One connection to a server on loopback. It never reconnects behind the test's back."""

    def __init__(self, server, host="127.0.0.1", tls=None):
        self.socket = socket.create_connection((host, server.port), HANG_S)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname=host)
        self._host = f"[{host}]" if ":" in host else host

    def __exit__(self, *_):
        self.socket.close()

    def head(self, framing):
        headers = {"Host": self._host, **HEADERS, **framing}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST /mcp HTTP/1.1\r\n{lines}\r\n".encode()

    def post(self, message, headers=None):
        body = json.dumps(message).encode()
        self.socket.sendall(self.head({"Content-Length": len(body), **(headers or {})}) + body)

    def response(self):
        with http.client.HTTPResponse(self.socket) as response:
            response.begin()
            return response.status, response.headers, response.read()

    def rpc(self, method, params=None):
        self.post(request(method, params))
        return json.loads(self.response()[2])

    def is_dropped(self):
        """Wait for the server's next move. True if that is to close the connection."""
        with contextlib.suppress(ConnectionError):
            return not self.socket.recv(1)
        return True


def health_of(server, **headers):
    status, _, body = server.send(None, headers, "GET", "/health")
    return status, json.loads(body)


def wait_until_served(server):
    def is_served():
        with contextlib.suppress(ConnectionError):
            return server.send(request("ping"))[0] == 200

    wait_for(is_served, HANG_S)


def audit_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]
