"""`nxd-generation serve`"""

import ipaddress
import os
import signal
import socket
import threading
from argparse import Namespace
from dataclasses import fields
from typing import Any

from ..backends.select import select_backend
from ..messages import check_integer
from ..server.settings import ServerSettings
from .answering import Answerer
from .loading import given, open_source, say

try:
    import uvicorn

    from ..server.app import make_app
    from ..server.worker import Worker
except ImportError as error:
    raise ImportError(f'The server needs `{error.name}`: pip install ".[server]"') from error

CONFIG = {"batch_size": 8, "token_masks": True, "prompt_scoring": True}
_LOWEST = {"max_body_bytes": 1, "max_n": 1, "max_queue": 0, "prefill_budget": 1, "drain_seconds": 0}


def read_settings(args: Namespace) -> ServerSettings:
    values = {"served_model_name": args.model, "api_key": os.environ.get("NXD_API_KEY")}
    settings = ServerSettings(**values | given(args, [field.name for field in fields(ServerSettings)]))
    for name, low in _LOWEST.items():
        check_integer(f"--{name}", getattr(settings, name), low)
    if settings.api_key is not None and not settings.api_key.strip():
        raise ValueError("The API key is empty. Give one, or leave out --api_key and unset NXD_API_KEY.")
    return settings


def make_worker(args: Namespace) -> Worker:
    """Checks the flags now. The model loads when the worker starts."""
    settings, answerer = read_settings(args), Answerer(args, open_source(args), **CONFIG)
    if args.system is not None:
        raise ValueError("--system does not apply to a server, whose clients send their own messages.")
    if answerer.config.tp_degree > 1 and select_backend(args.backend).name != "neuron":
        raise ValueError("Only the `neuron` back end serves with --tensor_parallel_size. On a CPU, use its threads.")
    return Worker(lambda: (answerer.model, answerer.options), settings)


def listen(host: str, port: int) -> socket.socket:
    check_integer("--port", port, 0, 65535)
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise OSError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a small chunk waits for the last one's ACK
    return listener


def make_server(worker: Worker) -> uvicorn.Server:
    drain = worker.settings.drain_seconds
    options: dict[str, Any] = {"log_level": "warning", "access_log": False, "server_header": False}
    return uvicorn.Server(uvicorn.Config(make_app(worker), timeout_graceful_shutdown=drain, **options))


def run(args: Namespace) -> None:
    worker, listener = make_worker(args), listen(args.host, args.port)
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_loopback and worker.settings.api_key is None:
        say(f"Anyone who can reach {host} can use this server. Set --api_key or NXD_API_KEY.")
    server, url = make_server(worker), f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def announce() -> None:
        worker.settled.wait()
        if worker.failure:
            server.should_exit = True
        else:
            say(f"Serving {worker.settings.served_model_name} at {url}/v1")

    say(f"Listening on {url}; /health answers 200 once the model is ready.")
    # uvicorn drains and then sends the signal again, which must not make a clean stop look like a kill.
    signal.signal(signal.SIGTERM, server.handle_exit)
    worker.start()
    threading.Thread(target=announce, daemon=True).start()
    try:
        server.run([listener])
    finally:
        worker.stop()
    if worker.failure:
        raise worker.failure
