"""Report versions, devices and back ends, and self-test each."""

from __future__ import annotations

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    from chainer_ub.tools._doctor import examine

    findings = []
    for finding in examine():
        findings.append(finding)
        if not args.json:
            print(f"{finding.subject:15}{finding.state:8}{finding.detail}", flush=True)
    if args.json:
        print(json.dumps([finding._asdict() for finding in findings], indent=1))
    return any(finding.state == "failed" for finding in findings)
