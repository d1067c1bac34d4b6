"""Pictures for the tests, and a host on loopback that serves them."""

import base64
import contextlib
import io
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def noise(width=40, height=24, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def saved(picture, kind="PNG", **settings):
    file = io.BytesIO()
    picture.save(file, kind, **settings)
    return file.getvalue()


def data_url(picture):
    return "data:image/png;base64," + base64.b64encode(picture if type(picture) is bytes else saved(picture)).decode()


def header_only(width, height):
    """A PNG that claims this size. Decoding it fails."""
    data = saved(noise())
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:45]


def url_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url if isinstance(url, str) else data_url(url), **more}}


def asking(*parts, text="What is it?"):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


@contextlib.contextmanager
def hosting(pages):
    """`pages` has bytes, or a function of the handler, by path. Gives the host's URL, and the paths asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            page = pages.get(self.path)
            if callable(page):
                with contextlib.suppress(OSError):
                    page(self)
            else:
                self.reply(404 if page is None else 200, page or b"")

        def reply(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{host.server_port}", asked
        finally:
            host.shutdown()
