"""HTTP clients for requests to the Hub, set up as the Hub client's own are."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from queue import LifoQueue
from ssl import SSLContext
from threading import Lock
from typing import TYPE_CHECKING

from huggingface_hub import utils

from ffn_inspect.errors import InspectError

# Hub client 2 is built on httpx2, and the clients of a user's factory raise that library's errors.
if TYPE_CHECKING or hasattr(utils, "httpx"):
    from huggingface_hub.utils import httpx as httpx  # type: ignore[attr-defined]
else:
    import httpx

CONNECTIONS = 64  # to the Hub, and as many to its CDN


class Connections:
    """A client to each connection, the warmest on top: one shared pool scans all its connections at every request."""

    def __init__(self) -> None:
        self._clients: LifoQueue[httpx.Client | None] = LifoQueue()
        for _ in range(CONNECTIONS):
            self._clients.put(None)
        self._lock = Lock()

    @contextmanager
    def client(self) -> Iterator[httpx.Client]:
        own = self._clients.get()
        try:
            if _has_users_factory():
                yield utils.get_session()  # type: ignore[attr-defined]
                return
            with self._lock:
                own = own or self._new_client()
            yield own
        finally:
            self._clients.put(own)

    def _new_client(self) -> httpx.Client:
        try:
            client = httpx.Client(verify=self._tls)
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            message = f"cannot set up a connection ({type(error).__name__})"
            raise InspectError(message, "check the proxy and certificate settings in the environment") from error
        weakref.finalize(self, client.close)
        return client

    @cached_property
    def _tls(self) -> SSLContext:
        return httpx.create_ssl_context()


_IN_USE: weakref.WeakValueDictionary[tuple[int, str], Connections] = weakref.WeakValueDictionary()


def connections_to(destination: str) -> Connections:
    """All open models share them, or two large ones would need more than the 256 descriptors that macOS allows.

    A forked process gets its own, since it must not write to its parent's sockets.
    """
    return _IN_USE.setdefault((os.getpid(), destination), Connections())


def _has_users_factory() -> bool:
    """Whether `set_client_factory` was called. Hub clients before 1.0 have no such function."""
    from huggingface_hub.utils import _http

    return hasattr(_http, "set_client_factory") and _http._GLOBAL_CLIENT_FACTORY is not _http.default_client_factory
