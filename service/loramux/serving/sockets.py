"""Ports and certificates, with one clear line for each way that they can be wrong."""

import contextlib
import errno
import socket
import ssl
from collections.abc import Iterator

from loramux.config import Config, TlsConfig
from loramux.errors import StartupError

_BACKLOG = 2048


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def local_host(host: str) -> str:
    """Where a client on this machine finds a server that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def listen(host: str, port: int, setting: str, share: bool = False) -> socket.socket:
    """`share` lets a gateway's replacement listen on the same port before the old one has stopped."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, reuse_port=share, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            flag = setting.replace("_", "-")
            raise StartupError(
                f"Port {port} is in use. Stop what is using it, or pass another --{flag}."
            ) from None
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(f"Cannot listen on {address(host, port)}: {reason}.") from None


@contextlib.contextmanager
def keeping_off_ipv6(host: str, port: int) -> Iterator[None]:
    """Holds the IPv6 port while gRPC binds. Given 0.0.0.0, gRPC would listen on every IPv6 address too."""
    with contextlib.ExitStack() as stack:
        if host == "0.0.0.0":
            with contextlib.suppress(OSError):  # There is no IPv6, or the port is taken already.
                holder = stack.enter_context(socket.socket(socket.AF_INET6))
                holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                holder.bind(("::", port))
        yield


def tls_context(tls: TlsConfig) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(tls.certificate, tls.key, password=lambda: b"")  # Never prompt.
    except OSError as error:
        reason = (
            "they are not a matching, unencrypted PEM pair"
            if isinstance(error, ssl.SSLError)
            else error.strerror
        )
        raise StartupError(f"Cannot use {tls.certificate} and {tls.key} for TLS: {reason}.") from None
    return context


def check_listeners(config: Config) -> None:
    for setting in ("http_port", "grpc_port", "metrics_port"):
        listen(config.host, getattr(config, setting), setting).close()
    if config.tls is not None:
        tls_context(config.tls)
