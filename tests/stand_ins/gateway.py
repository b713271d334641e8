"""What stands before a production Triton: TLS, a token, a path, and another way with HTTP."""

import http.client
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/triton"
REQUESTS_PER_CONNECTION = 7


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    served = 0

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        given, headers = self.headers.get("Authorization"), {}
        if given != f"Bearer {self.server.token}":
            status, answer = 401, f"{given} is not known here".encode()
        elif not self.path.startswith(PREFIX):
            status, answer = 404, b""
        else:
            triton = http.client.HTTPConnection("127.0.0.1", self.server.behind)
            triton.request(self.command, self.path.removeprefix(PREFIX), body, self.headers)
            reply = triton.getresponse()
            status, answer, headers = reply.status, reply.read(), dict(reply.getheaders())
            triton.close()
        self.served += 1
        self.send_response(status)
        for name, value in headers.items():
            if name != "Content-Length":
                self.send_header(name.lower(), value)
        if self.served == REQUESTS_PER_CONNECTION:
            self.send_header("connection", "close")
        if self.served % 2:
            self.send_header("content-length", str(len(answer)))
        else:
            self.send_header("transfer-encoding", "chunked")
            parts = [*filter(None, (answer[:9], answer[9:])), b""]
            answer = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in parts)
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Gateway(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, behind, token, certificate):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.behind, self.token = behind, token
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        certificate.configure_cert(self._tls)
        self.url = f"https://127.0.0.1:{self.server_port}{PREFIX}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, request, address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._tls.wrap_socket(request, server_side=True) as secure:
            super().finish_request(secure, address)

    def handle_error(self, *_):
        pass  # a client that distrusts the certificate hangs up
