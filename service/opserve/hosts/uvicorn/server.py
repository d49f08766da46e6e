"""This module runs the app under uvicorn, and handles the process's start, signals and exit."""

import asyncio
import contextlib
import ctypes
import gc
import ipaddress
import logging
import os
import signal
import socket
import ssl
import sys
from types import FrameType

import uvicorn

from ... import logs
from ...engine.engine import Engine
from ...errors import StartupError
from ...http import status
from ...http.app import create_app
from ...settings import Settings, flag
from .connection import Connection

# This is longer than proxies keep an idle connection, so they never reuse one that the server is closing.
KEEP_ALIVE_SECONDS = 75
LOST_DEVICE_DELAY_SECONDS = 2  # Probes and callers get this long to hear of the loss.
WATCH_SECONDS = 0.5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

log = logging.getLogger(__name__)


def _tune_process() -> None:
    # By default glibc returns each socket read's memory to the system, and faults it in again for the next.
    with contextlib.suppress(OSError, AttributeError, TypeError):  # Other C libraries have no mallopt.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
    # The event loop waits this long for the GIL, after every system call, while a thread runs Python.
    sys.setswitchinterval(0.001)


def warn_if_open(settings: Settings, hosts: list[str]) -> None:
    if not settings.api_key and not all(ipaddress.ip_address(host).is_loopback for host in hosts):
        log.warning("%s is open to the network with no API key; set %s", settings.host, flag("api_key"))


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: Engine) -> None:
        super().__init__(config)
        self._engine = engine

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._engine.start()  # The lifespan would start it too, but would report a failure as a traceback.
        await super().startup(sockets)
        self._watcher = asyncio.create_task(self._watch())
        gc.freeze()  # A full collection over the compiler's objects would stall requests.
        settings = self._engine.settings
        addresses = [listener.getsockname()[:2] for server in self.servers for listener in server.sockets]
        warn_if_open(settings, [host for host, _ in addresses])
        host, port = addresses[0]
        url = f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        devices = [device.name for device in self._engine.devices.all]
        log.info("listening on %s", url, extra={"fields": {"url": url, "devices": devices}})

    async def _watch(self) -> None:
        """Drop the connections that have stalled, and shut down once a GPU is lost."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.drop_if_stalled(self._engine.settings)
            if self._engine.devices.lost.is_set() and not self.should_exit:
                self.config.timeout_lame_duck = LOST_DEVICE_DELAY_SECONDS
                self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._engine.draining = True
        if sig == signal.SIGINT:  # Ctrl+C comes from a person, who has no load balancer to wait for.
            self.config.timeout_lame_duck = 0
            self.force_exit = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.draining = True
        log.info("shutting down")
        await super().shutdown(sockets)
        await asyncio.sleep(0.05)  # This lets the last refusals be written.
        logging.shutdown()
        # Python's own exit would wait for any kernel that is still running, or that hangs on a failed GPU.
        os._exit(1 if self._engine.devices.lost.is_set() else 0)


def serve(settings: Settings) -> None:
    """Serve until told to stop, then end the process. Raise `StartupError` if the server cannot start."""
    logs.configure(settings.log_level)
    _tune_process()
    app = create_app(settings)
    engine: Engine = app.state.engine
    config = uvicorn.Config(
        app,
        host=settings.host,
        port=settings.port,
        http=Connection,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_lame_duck=settings.shutdown_delay,  # type: ignore[arg-type]
        timeout_graceful_shutdown=settings.shutdown_timeout,  # type: ignore[arg-type]
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        files = f"{flag('tls_cert')} and {flag('tls_key')}"
        raise StartupError(f"{files} must be a readable PEM certificate and its key: {error}") from None
    # These are built now, so that no request holds up the event loop with them.
    app.openapi()
    status.operator_list()
    _Server(config, engine).run()
