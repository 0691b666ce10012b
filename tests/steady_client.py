"""Calls Lookup without pause through gRPC's own balancing and retries, for the test of a rolling restart.

For each line on stdin it waits for more calls to end, and prints the failures so far as a JSON list.
"""

import json
import sys
import threading
from pathlib import Path

import grpc  # type: ignore[import-untyped]

CALLERS = 4
CALLS_A_REPORT = 50


def text_field(number: int, text: str) -> bytes:
    """A protobuf string of under 128 bytes."""
    return bytes([number << 3 | 2, len(text)]) + text.encode()


def main() -> None:
    config, target, account, listener, feed = sys.argv[1:]
    options = [
        ("grpc.service_config", Path(config).read_text()),
        # gRPC would send the whole list of addresses, which is no valid authority.
        ("grpc.default_authority", "segmentd"),
        ("grpc.enable_http_proxy", 0),
    ]
    channel = grpc.insecure_channel(target, options)
    grpc.channel_ready_future(channel).result(timeout=60)
    lookup = channel.unary_unary("/segmentd.v1.LookupService/Lookup")
    request = text_field(1, account) + text_field(2, listener)
    failures: list[str] = []
    wanted, ended = threading.Event(), threading.Semaphore(0)
    stop = threading.Event()

    def keep_calling() -> None:
        while not stop.wait(0.001):
            try:
                if feed.encode() not in lookup(request, timeout=30):
                    failures.append("an answer had no segments")
            except grpc.RpcError as error:
                failures.append(str(error))
            if wanted.is_set():
                ended.release()

    callers = [threading.Thread(target=keep_calling) for _ in range(CALLERS)]
    for caller in callers:
        caller.start()
    try:
        for _ in sys.stdin:
            wanted.set()
            for _ in range(CALLS_A_REPORT):
                ended.acquire()
            wanted.clear()
            print(json.dumps(failures[:3]), flush=True)
    finally:
        stop.set()


if __name__ == "__main__":
    main()
