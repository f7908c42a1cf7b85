"""A loopback proxy that adds the API key, for the conformance suite, which cannot send one."""

import contextlib
import socket
import socketserver
import threading
from http.client import parse_headers


class AddKey(socketserver.StreamRequestHandler):
    """Passes on one request with its headers as they came, and the reply byte for byte."""

    def handle(self):
        request_line = self.rfile.readline()
        if not request_line:
            return
        headers = parse_headers(self.rfile)
        body = self.rfile.read(int(headers["Content-Length"] or 0))
        added = [("Authorization", f"Bearer {self.server.key}"), ("Connection", "close")]
        lines = "".join(f"{name}: {value}\r\n" for name, value in [*headers.items(), *added])
        with socket.create_connection(("127.0.0.1", self.server.target_port), 60) as target:
            target.sendall(request_line + lines.encode("latin-1") + b"\r\n" + body)
            while data := target.recv(65536):
                self.wfile.write(data)


@contextlib.contextmanager
def key_proxy(target_port, key):
    """Yields a URL at which the server on that loopback port needs no key."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), AddKey) as proxy:
        proxy.target_port, proxy.key, proxy.daemon_threads = target_port, key, True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}/mcp"
        finally:
            proxy.shutdown()
