"""HTTP requests to the Hub: ranges that are checked before their body is read, bounded waits, and short errors."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from threading import Lock
from typing import Any

from huggingface_hub import constants
from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]

from ffn_inspect import __version__
from ffn_inspect.errors import InspectError, RefusedError, UnreachableError
from ffn_inspect.progress import Progress, no_progress
from ffn_inspect.sources import retries
from ffn_inspect.sources.connections import connections_to, httpx
from ffn_inspect.sources.retries import Retries, RetryError, stated_wait, wait_out

CHECK_ENDPOINT = "check HF_ENDPOINT, and any proxy or sign-in page in between"
_SLOWEST_RATE = 1000  # bytes a second
_MOST_REDIRECTS = 20
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class Transport:
    def __init__(self, repo_id: str, revision: str, progress: Progress) -> None:
        self.retries = Retries(progress)
        self._repo_id = repo_id
        self._revision = revision
        self._host = re.sub(r"^.*?://(.*@)?", "", constants.ENDPOINT)
        self._to_hub, self._to_cdn = connections_to("hub"), connections_to("cdn")
        self._addresses: dict[str, str] = {}
        self._address_locks: dict[str, Lock] = defaultdict(Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        """The token and the signed addresses stay behind. A copy finds its own."""
        return Transport, (self._repo_id, self._revision, no_progress)

    def get(self, url: str, what: str, limit: int, timeout: int) -> tuple[bytes, str | None]:
        """A whole answer, and the address of its next page if it has one."""

        def attempt() -> tuple[bytes, str | None]:
            content = bytearray()
            with self._request("GET", url, what, timeout, {}) as response:
                self._refuse_failure(response, what)
                for chunk in _chunks(response, timeout):
                    content += chunk
                    if len(content) > limit:
                        raise InspectError(f"{self._host} sent more than {limit:,} bytes for {what}")
                link = response.links.get("next")
                return bytes(content), str(response.url.join(link["url"])) if link else None

        return self.retries.run(attempt)

    def get_range(
        self, url: str, file: str, size: int, start: int, stop: int, write: Callable[[int, bytes], None]
    ) -> None:
        """Pass each piece of a range to `write` with its offset in the range. `size` is the file's, as listed."""
        position, timeout = start, constants.HF_HUB_DOWNLOAD_TIMEOUT
        stop_if_interrupted = self.retries.watch()

        def attempt() -> None:
            nonlocal position
            address = self._address(url, file) if _holds_weights(file) else url
            headers = {"Range": f"bytes={position}-{stop - 1}", "Accept-Encoding": "identity"}
            with self._request("GET", address, file, timeout, headers) as response:
                if address != url and response.status_code in (400, 401, 403, 404, 410):
                    raise self._expired(url, address, file)
                if response.status_code == 416:
                    raise self._not_the_file(file, size)
                self._refuse_failure(response, file)
                position, end = self._answered_range(response, file, size, start, position)
                for chunk in _chunks(response, timeout):
                    stop_if_interrupted()
                    if position + len(chunk) > end:
                        raise self._not_the_file(file, size)
                    piece = chunk[: stop - position]
                    write(position - start, piece)
                    position += len(piece)
                    if len(piece) < len(chunk):
                        return
            if position < min(end, stop):
                raise self._dropped(file)

        while position < stop:
            self.retries.run(attempt)

    def _answered_range(
        self, response: httpx.Response, file: str, size: int, start: int, position: int
    ) -> tuple[int, int]:
        """Where in the file the body begins and ends."""
        headers = response.headers
        found = re.fullmatch(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})", headers.get("Content-Range", ""))
        if response.status_code == 206 and found and int(found[1]) == position <= int(found[2]):
            if int(found[3]) != size:
                raise self._not_the_file(file, size)
            return position, int(found[2]) + 1
        if response.status_code == 200:
            if "Content-Encoding" not in headers and headers.get("Content-Length", str(size)) != str(size):
                raise self._not_the_file(file, size)
            if start == 0 and not _holds_weights(file):
                return 0, size  # a small file, sent whole
        fault = "ignores Range requests" if response.status_code == 200 else "answers with the wrong byte range"
        raise InspectError(
            f"{self._host} {fault}, so {file} cannot be read in part",
            "use an endpoint that supports ranges, or download the model and give its folder",
        )

    def _address(self, url: str, file: str) -> str:
        """Where a file's ranges are served. Requests to the CDN do not count against the Hub's rate limit."""
        with self._address_locks[url]:
            if url not in self._addresses:
                self._addresses[url] = self._resolve(url, file)
            return self._addresses[url]

    def _resolve(self, url: str, file: str) -> str:
        # No Range goes with this request, or the address may be signed for that range alone.
        for _ in range(_MOST_REDIRECTS):
            with self._request("HEAD", url, file, constants.HF_HUB_ETAG_TIMEOUT, {}) as response:
                response.read()  # so that the connection can be used again
                if not response.next_request:
                    self._refuse_failure(response, file)
                    return url
                url = str(response.next_request.url)
                if "X-Linked-Etag" in response.headers or not _is_on_hub(url):
                    return url
        raise self._no_address(file)

    def _expired(self, url: str, address: str, file: str) -> RetryError:
        with self._address_locks[url]:
            if self._addresses.get(url) == address:  # another thread may have renewed it
                del self._addresses[url]
        return RetryError(InspectError(f"the download address of {file} keeps expiring"), (0, 0, 0))

    @contextmanager
    def _request(
        self, method: str, url: str, what: str, timeout: int, headers: dict[str, str]
    ) -> Iterator[httpx.Response]:
        if constants.HF_HUB_OFFLINE:
            message = f"offline mode is on, and the cache lacks {what} of {self._repo_id}"
            raise UnreachableError(message, "unset HF_HUB_OFFLINE, or give a local folder")
        with self._named_failures(what, timeout):
            connections, login = (self._to_hub, self._login) if _is_on_hub(url) else (self._to_cdn, {})
            with (
                connections.client() as client,
                client.stream(
                    method,
                    url,
                    headers={"User-Agent": f"ffn-inspect/{__version__}", **headers, **login},
                    timeout=timeout,
                    follow_redirects=method == "GET",
                ) as response,
            ):
                yield response

    @cached_property
    def _login(self) -> dict[str, str]:
        token = get_token_to_send(None)
        if token and not re.fullmatch(r"[!-~]+", token):
            raise InspectError("the Hugging Face token holds characters that no token has", _LOG_IN)
        return {"Authorization": f"Bearer {token}"} if token else {}

    @contextmanager
    def _named_failures(self, what: str, timeout: int) -> Iterator[None]:
        # The library's own messages are left out where they could hold a token or a signed address.
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            message = f"cannot reach {self._host} for {self._repo_id}: {error}"
            unreachable = UnreachableError(message, "check the network and HF_ENDPOINT")
            raise RetryError(unreachable, retries.PAUSES[:1]) from error
        except httpx.TimeoutException as error:
            message = f"{self._host} stalled for {timeout} s on {what} of {self._repo_id}"
            raise RetryError(UnreachableError(message, "try again later"), retries.PAUSES[:1]) from error
        except (httpx.UnsupportedProtocol, httpx.InvalidURL, httpx.TooManyRedirects) as error:
            raise self._no_address(what) from error
        except httpx.HTTPError as error:
            raise self._dropped(what) from error

    def _no_address(self, what: str) -> InspectError:
        return InspectError(f"{self._host} leads to no usable address for {what}", "check HF_ENDPOINT")

    def _not_the_file(self, file: str, size: int) -> UnreachableError:
        message = f"the answer for {file} of {self._repo_id} is not the file of {size:,} bytes that the Hub lists"
        return UnreachableError(message, CHECK_ENDPOINT)

    def _dropped(self, what: str) -> RetryError:
        message = f"{self._host} keeps dropping the connection for {what}"
        return RetryError(UnreachableError(message, "try again later"), retries.PAUSES)

    def _refuse_failure(self, response: httpx.Response, what: str) -> None:
        if response.is_success:
            return
        status, code, repo = response.status_code, response.headers.get("X-Error-Code"), self._repo_id
        wait = stated_wait(response.headers)
        later = f"try again in {wait} s" if wait else "try again later"
        if status == 429:
            hint = later if self._login else f"{later}, or {_LOG_IN}"
            raise wait_out(UnreachableError(f"{self._host} is rate-limiting these requests", hint), wait)
        if status >= 500 or status == 408:
            failure = UnreachableError(f"{self._host} fails with HTTP {status} on {what} of {repo}", later)
            raise RetryError(failure, retries.PAUSES) if wait is None else wait_out(failure, wait)
        if code == "GatedRepo":
            raise RefusedError(f"{repo} is gated", f"ask for access at {self._host}/{repo}, then {_LOG_IN}")
        if code == "RevisionNotFound":
            raise InspectError(f"{repo} has no revision {self._revision}", "give a branch, a tag or a commit")
        if code == "EntryNotFound":
            raise InspectError(f"{repo} has no file {what}")
        if status == 401 and self._login and code != "RepoNotFound":
            raise RefusedError(f"{self._host} refuses your token for {repo}", _LOG_IN)
        if status == 401:
            hint = f"check the name; if it is private, {_LOG_IN}"
            raise RefusedError(f"{repo} is not a local path, and on the Hub it is private or does not exist", hint)
        if status == 404 and "/api/models/" in response.url.path:
            at = "" if code or self._revision == "main" else f" at revision {self._revision}"
            hint = "check the name, and that your token may read it if it is private"
            raise RefusedError(f"{repo} is not a local path, and was not found on the Hub{at}", hint)
        reason = response.headers.get("X-Error-Message") or response.reason_phrase
        raise RefusedError(
            f"{self._host} refuses {what} of {repo} with HTTP {status}: {reason:.200}",
            "no local path has that name; check its spelling, and that your token may read it",
        )


def _holds_weights(file: str) -> bool:
    return file.lower().endswith((".safetensors", ".bin", ".pt", ".pth"))


def _is_on_hub(url: str) -> bool:
    """Whether the token may go there."""
    address, hub = httpx.URL(url), httpx.URL(constants.ENDPOINT)
    return address.netloc == hub.netloc and address.scheme in (hub.scheme, "https")


def _chunks(response: httpx.Response, timeout: int) -> Iterator[bytes]:
    deadline = time.monotonic() + timeout
    for chunk in response.iter_bytes():
        yield chunk
        now = time.monotonic()
        deadline = min(deadline + len(chunk) / _SLOWEST_RATE, now + timeout)
        if now > deadline:
            raise httpx.ReadTimeout("the answer trickles")
