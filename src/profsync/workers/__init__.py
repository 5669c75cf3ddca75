"""Talking to a server: the kinds that there are, the ways to reach one, and watching it."""

import os
import sys

# gRPC's own resolver reads only /etc/resolv.conf, which on macOS lacks a VPN's names. This must precede its import.
if sys.platform == "darwin":
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
