"""Serves a folder to this machine alone."""

import functools
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from etwgpu.errors import Error


class _Handler(SimpleHTTPRequestHandler):
    def guess_type(self, path: Any) -> str:
        # Some systems call a script plain text, which a browser does not run as a module.
        return "text/javascript" if str(path).endswith((".js", ".mjs")) else super().guess_type(path)

    def send_head(self) -> Any:
        # Another site can point its own name at this address.
        if self.headers.get("Host", "").partition(":")[0] not in ("localhost", "127.0.0.1"):
            return self.send_error(HTTPStatus.FORBIDDEN)
        return super().send_head()

    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-store")
        super().end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


def server(folder: Path, port: int = 0) -> ThreadingHTTPServer:
    """Port 0 is any free one."""
    try:
        return ThreadingHTTPServer(("127.0.0.1", port), functools.partial(_Handler, directory=folder))
    except (OSError, OverflowError) as error:
        raise Error(f"Cannot serve on port {port}: {error}. Choose another port.") from error
