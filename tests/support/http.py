"""A web server on the loopback interface."""

import contextlib
import http.server
import threading


@contextlib.contextmanager
def serve(routes):
    """Yields the base URL and a list of the paths requested. A route is bytes, or a function of the handler."""
    requested = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            route = routes.get(self.path.partition("?")[0])
            if route is None:
                self.send_error(404)
            elif callable(route):
                route(self)
            else:
                self.reply(200, route, {"Content-Length": len(route)})

        def reply(self, status, content=b"", headers=None):
            self.send_response(status)
            for key, value in (headers or {}).items():
                self.send_header(key, str(value))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requested
        finally:
            server.shutdown()
