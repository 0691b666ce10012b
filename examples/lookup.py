#!/usr/bin/env python3
"""Prints a listener's segments. It needs `pip install grpcio grpcio-tools`.

python3 examples/lookup.py 127.0.0.1:50051 12345 gaid:3a97dafe-b3ed-4cf2-ad37-42b5dcff6e20
"""

import os
import sys
from pathlib import Path

import grpc  # type: ignore[import-untyped]


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit("usage: lookup.py HOST:PORT ACCOUNT ID...")
    server, account, *ids = sys.argv[1:]
    # grpcio compiles a proto file that it finds on the module path.
    sys.path.append(str(Path(__file__).resolve().parent.parent / "proto"))
    messages, services = grpc.protos_and_services("segmentd.proto")

    token = os.environ.get("SEGMENTD_TOKEN")
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with grpc.insecure_channel(server) as channel:
        request = messages.LookupRequest(account=account, ids=ids)
        try:
            response = services.LookupServiceStub(channel).Lookup(request, metadata=metadata, timeout=10)
        except grpc.RpcError as error:
            sys.exit(f"{error.code().name}: {error.details()}")
    for feed in response.feeds:
        for segment_id in feed.segment_ids:
            print(f"{feed.feed}:{segment_id}")


if __name__ == "__main__":
    main()
