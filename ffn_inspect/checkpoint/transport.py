"""HTTP requests to the Hub: ranges that are checked before their body is read, bounded waits, and short errors."""

import re
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from queue import LifoQueue
from ssl import SSLContext
from threading import Lock
from typing import TypeVar

from huggingface_hub import constants
from huggingface_hub.utils import get_token_to_send, httpx  # type: ignore[attr-defined]

from ffn_inspect import __version__
from ffn_inspect.errors import InspectError

CONNECTIONS = 48
LONGEST_SILENCE = 20  # seconds; the Hub client's own setting can only shorten it
LONGEST_RATE_LIMIT_WAIT = 10
PAUSES = (0.2, 0.5, 1.5)  # before each retry
_SLOWEST_RATE = 1000  # bytes a second
_LOG_IN = "run `hf auth login` or set HF_TOKEN"

Result = TypeVar("Result")


class UnreachableError(InspectError):
    """The Hub gave no answer, so an earlier one may serve."""


class _RetryError(Exception):
    def __init__(self, final: InspectError, wait: float | None = None, tries: int = len(PAUSES) + 1) -> None:
        self.final = final
        self.wait = wait
        self.tries = tries


class Transport:
    def __init__(self, repo_id: str, revision: str) -> None:
        self._repo_id = repo_id
        self._revision = revision
        self._host = re.sub(r"^.*?://(.*@)?", "", constants.ENDPOINT)
        self._timeout = min(max(constants.HF_HUB_DOWNLOAD_TIMEOUT, 1), LONGEST_SILENCE)
        self._signed_urls: dict[str, str] = {}
        # A client to each connection, the warmest on top: one shared pool scans all its connections at every request.
        self._clients: LifoQueue[httpx.Client | None] = LifoQueue()
        for _ in range(CONNECTIONS):
            self._clients.put(None)
        self._lock = Lock()

    def get(self, url: str, what: str, limit: int) -> bytes:
        def attempt() -> bytes:
            content = bytearray()
            with self._request(url, {}, what) as response:
                self._refuse_failure(response, what)
                for chunk in self._chunks(response, what):
                    content += chunk
                    if len(content) > limit:
                        raise InspectError(f"{self._host} sent more than {limit:,} bytes for {what}")
            return bytes(content)

        return _with_retries(attempt)

    def get_range(self, url: str, file: str, start: int, stop: int, write: Callable[[int, bytes], None]) -> int:
        """Pass each piece of a range to `write` with its offset in the range, and return the file's size."""
        position, size = start, stop

        def attempt() -> None:
            nonlocal position, size
            headers = {"Range": f"bytes={position}-{stop - 1}", "Accept-Encoding": "identity"}
            with self._request(url, headers, file) as response:
                if response.status_code == 416:  # the file ends before the range begins
                    size = position
                    return
                self._refuse_failure(response, file)
                position, end, size = self._answered_range(response, file, start, position, stop)
                for chunk in self._chunks(response, file):
                    write(position - start, piece := chunk[: stop - position])
                    position += len(piece)
                    if len(piece) < len(chunk):
                        return
            if end is None:
                size = position
            elif position < min(end, stop):
                raise _RetryError(self._dropped(file))

        while position < min(stop, size):
            _with_retries(attempt)
        return size

    def _answered_range(
        self, response: httpx.Response, file: str, start: int, position: int, stop: int
    ) -> tuple[int, int | None, int]:
        """Where the body begins and, if that is stated, ends; and the file's size."""
        found = re.fullmatch(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})", response.headers.get("Content-Range", ""))
        if response.status_code == 206 and found and int(found[1]) == position <= int(found[2]):
            return position, int(found[2]) + 1, int(found[3])
        if response.status_code == 200 and start == 0 and not file.endswith(".safetensors"):
            return 0, None, stop + 1  # a small file sent whole; it is longer than the range until it proves to end
        fault = "ignores Range requests" if response.status_code == 200 else "answers with the wrong byte range"
        raise InspectError(
            f"{self._host} {fault}, so {file} cannot be read in part",
            "use an endpoint that supports ranges, or download the model and give its folder",
        )

    @contextmanager
    def _request(self, url: str, headers: dict[str, str], what: str) -> Iterator[httpx.Response]:
        if constants.HF_HUB_OFFLINE:
            message = f"offline mode is on, and the cache lacks {what} of {self._repo_id}"
            raise UnreachableError(message, "unset HF_HUB_OFFLINE, or give a local folder")
        # Going straight to the CDN saves a round trip, and does not count against the Hub's rate limit.
        signed = self._signed_urls.get(url)
        with (
            self._client() as client,
            self._named_failures(what),
            client.stream("GET", signed or url, headers=headers | ({} if signed else self._login)) as response,
        ):
            if signed and response.status_code in (400, 401, 403, 404, 410):
                self._signed_urls.pop(url, None)
                raise _RetryError(InspectError(f"the download address of {what} keeps expiring"), wait=0)
            if response.is_success and response.history and response.url.netloc != httpx.URL(url).netloc:
                self._signed_urls[url] = str(response.url)
            yield response

    @contextmanager
    def _client(self) -> Iterator[httpx.Client]:
        client = self._clients.get()
        try:
            with self._lock:
                client = client or self._new_client()
            yield client
        finally:
            self._clients.put(client)

    def _new_client(self) -> httpx.Client:
        headers = {"User-Agent": f"ffn-inspect/{__version__}"}
        try:
            client = httpx.Client(verify=self._tls, timeout=self._timeout, follow_redirects=True, headers=headers)
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            message = f"cannot set up a connection ({type(error).__name__})"
            raise InspectError(message, "check the proxy and certificate settings in the environment") from error
        weakref.finalize(self, client.close)
        return client

    @cached_property
    def _tls(self) -> SSLContext:
        return httpx.create_ssl_context()

    @cached_property
    def _login(self) -> dict[str, str]:
        token = get_token_to_send(None)
        if token and not re.fullmatch(r"[!-~]+", token):
            raise InspectError("the Hugging Face token holds characters that no token has", _LOG_IN)
        return {"Authorization": f"Bearer {token}"} if token else {}

    def _chunks(self, response: httpx.Response, what: str) -> Iterator[bytes]:
        deadline = time.monotonic() + self._timeout
        for chunk in response.iter_bytes():
            yield chunk
            now = time.monotonic()
            deadline = min(deadline + len(chunk) / _SLOWEST_RATE, now + self._timeout)
            if now > deadline:
                raise self._stalled(what)

    @contextmanager
    def _named_failures(self, what: str) -> Iterator[None]:
        # The library's own messages are left out where they could hold a token or a signed address.
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            message = f"cannot reach {self._host} for {self._repo_id}: {error}"
            raise _RetryError(UnreachableError(message, "check the network and HF_ENDPOINT"), tries=2) from error
        except httpx.TimeoutException as error:
            raise self._stalled(what) from error
        except (httpx.UnsupportedProtocol, httpx.InvalidURL, httpx.TooManyRedirects) as error:
            raise InspectError(f"{self._host} leads to no usable address for {what}", "check HF_ENDPOINT") from error
        except httpx.HTTPError as error:
            raise _RetryError(self._dropped(what)) from error

    def _stalled(self, what: str) -> _RetryError:
        message = f"{self._host} stalled for {self._timeout} s on {what} of {self._repo_id}"
        return _RetryError(UnreachableError(message, "try again later"), tries=2)

    def _dropped(self, what: str) -> UnreachableError:
        return UnreachableError(f"{self._host} keeps dropping the connection for {what}", "try again later")

    def _refuse_failure(self, response: httpx.Response, what: str) -> None:
        if response.is_success:
            return
        status, code, repo = response.status_code, response.headers.get("X-Error-Code"), self._repo_id
        if status == 429:
            raise self._rate_limited(response)
        if status >= 500 or status == 408:
            message = f"{self._host} fails with HTTP {status} on {what} of {repo}"
            raise _RetryError(UnreachableError(message, "try again later"))
        if code == "GatedRepo":
            raise InspectError(f"{repo} is gated", f"ask for access at {self._host}/{repo}, then {_LOG_IN}")
        if code == "RevisionNotFound":
            raise InspectError(f"{repo} has no revision {self._revision}", "give a branch, a tag or a commit")
        if code == "EntryNotFound":
            raise InspectError(f"{repo} has no file {what}")
        if status == 401 and self._login and code != "RepoNotFound":
            raise InspectError(f"{self._host} refuses your token for {repo}", _LOG_IN)
        if status == 401:
            hint = f"check the name; if it is private, {_LOG_IN}"
            raise InspectError(f"{repo} is not a local path, and on the Hub it is private or does not exist", hint)
        if status == 404 and "/api/models/" in response.url.path:
            at = "" if code or self._revision == "main" else f" at revision {self._revision}"
            hint = "check the name, and that your token may read it if it is private"
            raise InspectError(f"{repo} is not a local path, and was not found on the Hub{at}", hint)
        reason = response.headers.get("X-Error-Message") or response.reason_phrase
        raise InspectError(
            f"{self._host} refuses {what} of {repo} with HTTP {status}: {reason:.200}",
            "no local path has that name; check its spelling, and that your token may read it",
        )

    def _rate_limited(self, response: httpx.Response) -> Exception:
        stated = f"t={response.headers.get('Retry-After')};{response.headers.get('RateLimit')}"
        wait = int(found[1]) if (found := re.search(r"\bt=(\d{1,9})", stated)) else None
        hint = f"try again in {f'{wait} s' if wait else 'a few minutes'}" + ("" if self._login else f", or {_LOG_IN}")
        error = UnreachableError(f"{self._host} is rate-limiting these requests", hint)
        return error if wait and wait > LONGEST_RATE_LIMIT_WAIT else _RetryError(error, wait, tries=3)


def _with_retries(attempt: Callable[[], Result]) -> Result:
    tries = 0
    while True:
        try:
            return attempt()
        except _RetryError as failure:
            tries += 1
            if tries >= failure.tries:
                raise failure.final from None
            time.sleep(PAUSES[tries - 1] if failure.wait is None else failure.wait)
