"""The clients of `bench --server`. They run as a process of their own, so that they take no turns from the server."""

import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def ask(port: int, body: dict[str, Any]) -> dict[str, float]:
    began, first, tokens = time.perf_counter(), 0.0, 0
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(response.read().decode())
    for line in response:
        first = first or time.perf_counter() - began
        if b'"usage"' in line:
            tokens = json.loads(line.removeprefix(b"data: "))["usage"]["completion_tokens"]
    connection.close()
    return {"first_token": first, "latency": time.perf_counter() - began, "tokens": tokens}


def main() -> None:
    port, clients, bodies = json.load(sys.stdin)
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda body: ask(port, body), bodies))
    json.dump([time.perf_counter() - began, answers], sys.stdout)


if __name__ == "__main__":
    main()
