"""Puts the app on a socket, until it is told to stop."""

import asyncio
import ipaddress
import os
import signal
import socket
from contextlib import ExitStack
from math import ceil

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from cig_audit.progress import note, say
from cig_audit.settings.commands import TOKEN_VARIABLE, Limits
from cig_core.errors import InputError, refusing


def token_from_environment() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE)
    if token is None:
        return None
    if not (token.strip() and token.isascii()):  # an unset shell variable must not leave the server open
        raise InputError(f"{TOKEN_VARIABLE} is empty, or is not ASCII; give it a token, or unset it")
    return token.strip()


def reserve(host: str, port: int) -> socket.socket:
    """A port that is taken is found before the model loads. Connections are refused until `listen`."""
    if not host.strip():
        raise InputError("--host is empty; give 127.0.0.1, or 0.0.0.0 for every interface")
    with refusing(f"cannot listen on {host}, port {port}, so choose another --host or --port"), ExitStack() as opened:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        reserved = opened.enter_context(socket.socket(family, kind, protocol))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(address)
        opened.pop_all()  # it is closed here only on a failure
    return reserved


def is_loopback(reserved: socket.socket) -> bool:
    return ipaddress.ip_address(reserved.getsockname()[0]).is_loopback


def server_for(app: FastAPI, limits: Limits) -> uvicorn.Server:
    class WithDeadline(H11Protocol):
        """uvicorn itself waits without end for a request's headers, and for the rest of a body that was refused."""

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self.header_timer = self._close_unless_asked()

        def on_response_complete(self) -> None:
            self.header_timer.cancel()
            self.header_timer = self._close_unless_asked()
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self.header_timer.cancel()
            super().connection_lost(exc)

        def _close_unless_asked(self) -> asyncio.TimerHandle:
            last_request = self.cycle

            def close() -> None:
                if self.cycle is last_request:
                    self.transport.abort()

            return self.loop.call_later(limits.upload_seconds, close)

    config = uvicorn.Config(
        app,
        http=WithDeadline,
        ws="none",
        log_config=None,
        log_level="error",  # or else a client could fill the log with warnings
        server_header=False,
        timeout_graceful_shutdown=ceil(limits.answer_seconds),
    )
    return uvicorn.Server(config)


def listen(server: uvicorn.Server, reserved: socket.socket, has_token: bool) -> None:
    """SIGTERM and Ctrl-C let running requests finish, and then it returns."""
    host, port = reserved.getsockname()[:2]
    if not (has_token or is_loopback(reserved)):
        note(f"anyone who reaches this port can search, and see the gallery. {TOKEN_VARIABLE} sets a token.")
    # uvicorn raises its signal again once it has finished, which must not turn a clean stop into a failure.
    earlier = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        reserved.listen()
        say(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}")
        server.run([reserved])
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
