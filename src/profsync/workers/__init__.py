"""Talking to a worker: its profiler, its metrics page, and finding it."""

import os
import sys

# gRPC's own resolver reads only /etc/resolv.conf, which on macOS lacks a VPN's names. This must precede its import.
if sys.platform == "darwin":
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
