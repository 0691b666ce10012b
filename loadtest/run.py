#!/usr/bin/env python3
"""Runs ghz with each config in this folder, and fails on errors, on empty answers, or on a missed rate or p99.

ghz exits 0 whatever happens and does not look at answers, so this reads its report, and first sends a sample of each
data file through grpcurl. A token is read from SEGMENTD_TOKEN.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
SAMPLE = 200
# These include ghz's own time, and a stream's is for all of its 100 requests.
LOOKUP_P99_MS = {"lookup": 5.0, "is-member": 5.0, "batch-lookup": 20.0, "stream-lookup": 50.0, "match": 5.0}
# In a fleet, a write waits for the next chunk to be published.
MAX_P99_MS = LOOKUP_P99_MS | {"write": 500.0}

Json = dict[str, Any]


class Failure(Exception):
    """Why a call's test failed."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", metavar="CALL", help=f"of {', '.join(MAX_P99_MS)} (default: all but write)")
    parser.add_argument("--server", metavar="HOST:PORT", help="in place of each config's host")
    parser.add_argument("--data", type=Path, default=HERE / "data", help="what `segmentd generate --ghz` wrote")
    parser.add_argument("--duration", help="in place of each config's, such as 10s")
    parser.add_argument("--rps", type=int, help="calls a second, in place of each config's")
    parser.add_argument("--min-rate-percent", type=float, default=95, help="fail below this much of rps (default: 95)")
    parser.add_argument("--cacert", help="speak TLS, and trust this certificate")
    parser.add_argument("--max-p99-ms", type=float, help="in place of each call's own limit")
    args = parser.parse_args()
    for unknown in set(args.calls) - set(MAX_P99_MS):
        parser.error(f"there is no call {unknown!r}")
    for program in ("ghz", "grpcurl"):
        if not shutil.which(program):
            parser.error(f"{program} is not on the PATH")

    failed = False
    for call in args.calls or LOOKUP_P99_MS:
        try:
            config = configure(call, args)
            check_answers(config)
            min_rps = config["rps"] * args.min_rate_percent / 100
            print(f"{call}: {judge(run_ghz(config), min_rps, args.max_p99_ms or MAX_P99_MS[call])}")
        except Failure as failure:
            print(f"{call}: FAILED: {failure}")
            failed = True
    return int(failed)


def configure(call: str, args: argparse.Namespace) -> Json:
    config: Json = json.loads((HERE / f"{call}.json").read_text())
    data = args.data / Path(config["data-file"]).name
    if not data.is_file():
        raise Failure(f"{data} is missing; write it with `segmentd generate --ghz {args.data}`")
    config |= {"data-file": str(data), "host": args.server or config["host"], "format": "json"}
    config["duration"] = args.duration or config["duration"]
    config["rps"] = args.rps or config["rps"]
    if args.cacert:
        config |= {"insecure": False, "cacert": args.cacert}
    if token := os.environ.get("SEGMENTD_TOKEN"):
        config["metadata"] = {"authorization": f"Bearer {token}"}
    return config


def check_answers(config: Json) -> None:
    """A server that knows none of the listeners is fast, and proves nothing."""
    command = ["grpcurl", "-max-time", "10", "-d", "@"]
    command += ["-plaintext"] if config["insecure"] else ["-cacert", config["cacert"]]
    if "metadata" in config:
        command += ["-expand-headers", "-H", "authorization: Bearer ${SEGMENTD_TOKEN}"]
    for request in json.loads(Path(config["data-file"]).read_text())[:SAMPLE]:
        answer = json.loads(output([*command, config["host"], config["call"]], json.dumps(request)))
        if "error" in answer:
            raise Failure(repr(answer["error"]))
        if "changes" in request and "ignored" not in answer:
            return
        if any(any(answer.get(field, [])) for field in ("feeds", "listeners", "members", "campaigns")):
            return
    raise Failure("every answer is empty; load the inbox that was generated with this data, and set its campaigns")


def run_ghz(config: Json) -> Json:
    # Through a private file, so that the token is not on a command line.
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(config, file)
        file.flush()
        report: Json = json.loads(output(["ghz", "--config", file.name]))
    return report


def judge(report: Json, min_rps: float, max_p99_ms: float) -> str:
    codes = report.get("statusCodeDistribution") or {}
    if set(codes) != {"OK"}:
        raise Failure(f"status codes {codes}, errors {report.get('errorDistribution')}")
    if report["rps"] < min_rps:
        raise Failure(f"{report['rps']:.0f} calls a second, under {min_rps:.0f}; ghz or the server could not keep up")
    p99_ms = next(row["latency"] for row in report["latencyDistribution"] if row["percentage"] == 99) / 1e6
    if p99_ms > max_p99_ms:
        raise Failure(f"p99 is {p99_ms:.2f} ms, over {max_p99_ms} ms")
    return f"{report['count']} calls, {report['rps']:.0f} a second, p99 {p99_ms:.2f} ms"


def output(command: list[str], stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise Failure(f"{command[0]} said {done.stderr.strip()!r}")
    return done.stdout


if __name__ == "__main__":
    sys.exit(main())
