"""Clusters listen on ports that run any code sent to them, so tests start one only where nothing can reach it."""

import socket


def require_loopback_only():
    others = [name for _, name in socket.if_nameindex() if name != "lo"]
    if others:
        rule = "a cluster is started only in a network namespace that has nothing but loopback, as the Makefile makes"
        raise RuntimeError(f"{rule}; this one has {', '.join(others)}")
