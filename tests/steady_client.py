"""Calls Lookup from several threads through the example's client, until stdin ends.

It prints a line for each call: the segments, sorted, or "failed:" and why. `examples/` must be on PYTHONPATH.
"""

import os
import sys
import threading

from lookup import Client

import grpc  # type: ignore[import-untyped]

CALLERS = 8
PAUSE_S = 0.005


def main() -> None:
    target, account, listener, deadline_ms = sys.argv[1:]
    client = Client(target, account, "", int(deadline_ms) / 1000)
    stop = threading.Event()

    def keep_calling() -> None:
        while not stop.wait(PAUSE_S):
            try:
                outcome = " ".join(sorted(client.lookup([listener])))
            except grpc.RpcError as error:
                outcome = f"failed: {error.code().name} {error.details()!r}"
            # One write for each line, so that threads cannot mix theirs.
            os.write(sys.stdout.fileno(), f"{outcome}\n".encode())

    for _ in range(CALLERS):
        threading.Thread(target=keep_calling).start()
    sys.stdin.read()
    stop.set()


if __name__ == "__main__":
    main()
