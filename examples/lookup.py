#!/usr/bin/env python3
"""Prints a listener's segments, as an ad server would ask for them. It needs `pip install grpcio grpcio-tools`.

python3 examples/lookup.py 127.0.0.1:50051 12345 gaid:3a97dafe-b3ed-4cf2-ad37-42b5dcff6e20

It reads SEGMENTD_TOKEN, and SEGMENTD_DEADLINE_MS (default 100).
"""

import contextlib
import os
import sys
from pathlib import Path

import grpc  # type: ignore[import-untyped]

ROOT = Path(__file__).resolve().parent.parent
CONNECT_DEADLINE_S = 2


class PartialAnswer(Exception):
    """Without one of its feeds, a listener would seem to be outside the segments that a campaign excludes."""


class Client:
    """Asks a fleet for one account. Make one, and share it among threads."""

    def __init__(self, target: str, account: str, token: str, deadline_s: float) -> None:
        # grpcio compiles a proto file that it finds on the module path.
        sys.path.append(str(ROOT / "proto"))
        self.messages, services = grpc.protos_and_services("segmentd.proto")
        options = [
            ("grpc.service_config", (ROOT / "deploy/grpc-service-config.json").read_text()),
            ("grpc.keepalive_time_ms", 10_000),
            ("grpc.keepalive_timeout_ms", 2_000),
            # Without this too, grpcio stays connected to a frozen replica long after the keepalive timeout.
            ("grpc.http2.ping_timeout_ms", 2_000),
        ]
        channel = grpc.insecure_channel(target, options)
        self.service = services.LookupServiceStub(channel)
        self.account = account
        self.metadata = [("authorization", f"Bearer {token}")] if token else []
        self.deadline_s = deadline_s
        # This spares the first lookup the wait for a connection. If no replica is up, the channel keeps trying.
        with contextlib.suppress(grpc.FutureTimeoutError):
            grpc.channel_ready_future(channel).result(timeout=CONNECT_DEADLINE_S)

    def lookup(self, ids: list[str]) -> list[str]:
        """Returns each of a listener's segments as FEED:SEGMENT_ID in time, or raises RpcError or PartialAnswer."""
        request = self.messages.LookupRequest(account=self.account, ids=ids)
        answer = self.service.Lookup(request, metadata=self.metadata, timeout=self.deadline_s)
        if answer.unavailable_feeds:
            raise PartialAnswer(f"feeds are unavailable: {answer.unavailable_feeds}")
        return [f"{feed.feed}:{segment_id}" for feed in answer.feeds for segment_id in feed.segment_ids]


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit("usage: lookup.py TARGET ACCOUNT ID...")
    target, account, *ids = sys.argv[1:]
    deadline_s = int(os.environ.get("SEGMENTD_DEADLINE_MS", "100")) / 1000
    client = Client(target, account, os.environ.get("SEGMENTD_TOKEN", ""), deadline_s)
    try:
        segments = client.lookup(ids)
    except (grpc.RpcError, PartialAnswer) as error:
        # Nothing is known of the listener, so no campaign that names a segment may run, even to exclude it.
        cause = f"{error.code().name}: {error.details()}" if isinstance(error, grpc.RpcError) else error
        print(f"serving an untargeted ad: {cause}", file=sys.stderr)
        return
    for segment in segments:
        print(segment)


if __name__ == "__main__":
    main()
