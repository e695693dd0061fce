"""A loopback proxy in front of the tests' S3 server, which fails chosen requests."""

import ssl
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

SILENCE = "silence"


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None to pass a request on, `SILENCE`, or a status to answer.

    A negative status is answered after the request has been passed on, as when a reply is lost.
    """

    request_queue_size = 128

    def __init__(self, upstream, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.closing = urlsplit(upstream).netloc, threading.Event()
        self.fault, self.code, self.requests = lambda method, path: None, None, []
        self.region = None  # If it is set, requests that are signed for another are redirected.
        self.url = f"http{'s' if certificate else ''}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # Clients hang up on a proxy that fails them.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append((self.command, self.path, self.headers.get("Authorization", "")))
        if proxy.region and f"/{proxy.region}/" not in self.headers.get("Authorization", ""):
            error = b"<Error><Code>PermanentRedirect</Code></Error>"
            headers = {"x-amz-bucket-region": proxy.region}
            self.answer(301, headers, error)
            return
        if (fault := proxy.fault(self.command, self.path)) == SILENCE:
            proxy.closing.wait()
            return
        if fault is None or fault < 0:
            upstream = HTTPConnection(proxy.upstream)
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            status, headers, content = reply.status, dict(reply.getheaders()), reply.read()
            upstream.close()
        if fault is not None:
            error = f"<Error><Code>{proxy.code}</Code><Message>No.</Message></Error>"
            status, headers, content = abs(fault), {}, error.encode() if proxy.code else b"Sorry"
        self.answer(status, headers, content)

    def answer(self, status, headers, content):
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(status)
        for header in ({"Content-Length": len(content)} | headers).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def log_message(self, *_):
        pass
