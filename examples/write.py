#!/usr/bin/env python3
"""Adds a listener to a segment for an hour, as a tracker would. It needs `pip install grpcio grpcio-tools`.

python3 examples/write.py 127.0.0.1:50051 events/site gaid:3a97dafe-b3ed-4cf2-ad37-42b5dcff6e20 visited

In a fleet the target is the loader. It reads SEGMENTD_TOKEN.
"""

import os
import sys
import time
from pathlib import Path

import grpc  # type: ignore[import-untyped]

DEADLINE_S = 5
# It is safe to repeat a write, so one that failed in one of these ways is sent again after each of these waits.
PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.DEADLINE_EXCEEDED)
WAITS_S = [0.1, 0.4, 1.6]


def main() -> None:
    if len(sys.argv) != 5:
        sys.exit("usage: write.py TARGET FEED ID SEGMENT")
    target, feed, listener, segment = sys.argv[1:]
    sys.path.append(str(Path(__file__).resolve().parent.parent / "proto"))
    messages, services = grpc.protos_and_services("segmentd.proto")
    service = services.WriteServiceStub(grpc.insecure_channel(target))
    metadata = [("authorization", f"Bearer {os.environ.get('SEGMENTD_TOKEN', '')}")]
    request = messages.WriteRequest(feed=feed, changes=[messages.Change(id=listener, add=[segment], ttl_s=3600)])
    waits_s = list(WAITS_S)
    while True:
        try:
            answer = service.Write(request, metadata=metadata, timeout=DEADLINE_S)
            break
        except grpc.RpcError as error:
            if error.code() not in PASSING or not waits_s:
                sys.exit(f"not written: {error.code().name}: {error.details()}")
            time.sleep(waits_s.pop(0))
    if answer.ignored:
        sys.exit(f"not written: {answer.ignored[0].cause}")
    print(f"written at version {answer.version}")


if __name__ == "__main__":
    main()
