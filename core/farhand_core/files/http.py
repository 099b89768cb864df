"""Files on a web server.

fsspec opens the connections. Its requests won't do: they take in a whole reply before anyone can
see that it is not the range or the version that was asked for.
"""

from __future__ import annotations

import contextlib
import re
import time
import urllib.parse
from typing import Any

import aiohttp
import fsspec.asyn
import yarl

from farhand_core.files.origins import Origin, Reply, Version
from farhand_core.files.retries import http_time
from farhand_core.files.roots import changed, outside

_SILENCE_SECONDS = 30
_MARKS = ("ETag", "Last-Modified")
_SLOW_DOWN = (429, 503)
_SETTLED_SECONDS = 2


def options(root: str, is_confined: bool) -> dict[str, Any]:
    """Returns the arguments for fsspec's file system."""
    base = yarl.URL(root.rstrip("/") + "/")

    async def check_redirect(session: Any, context: Any, event: Any) -> None:
        headers = event.response.headers
        target = event.url.join(yarl.URL(headers.get("Location") or headers.get("URI", "")))
        is_inside = target.origin() == base.origin() and target.path.startswith(base.path)
        if not is_inside or ".." in target.path.split("/"):
            event.response.close()
            raise outside("the server redirects to elsewhere")

    async def connect(**arguments: Any) -> aiohttp.ClientSession:
        redirects = aiohttp.TraceConfig()
        if is_confined:
            redirects.on_request_redirect.append(check_redirect)
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # each shard of a model may be holding one
            timeout=timeout,
            trace_configs=[redirects],
            trust_env=True,
            requote_redirect_url=is_confined,  # it would spoil a signature
        )

    return {"get_client": connect}


class HttpOrigin(Origin):
    def look(self, path: str) -> Version:
        try:
            response = self._request("HEAD", path)
        except (aiohttp.ClientResponseError, FileNotFoundError) as error:
            if getattr(error, "status", None) in _SLOW_DOWN:
                raise
            response = None  # some servers have no HEAD, and a signed URL is good only for GET
        if response is None or _size(response) is None:
            response = self._request("GET", path, range(1))
        with contextlib.closing(_Body(self._fs.loop, response)):
            marks = tuple(_marks(response).items())
            return Version(_size(response), marks, _has_exact_etag(response))

    def get(self, path: str, version: Version, span: range | None) -> Reply:
        response = self._request("GET", path, span)
        with contextlib.ExitStack() as unless_sound:
            body = _Body(self._fs.loop, response)
            unless_sound.callback(body.close)
            marks, size = _marks(response), _size(response)
            is_resized = None not in (size, version.size) and size != version.size
            if is_resized or any(marks.get(name, old) != old for name, old in version.marks):
                raise changed()
            is_whole = response.status != 206
            sent = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            if not is_whole and (span is None or (sent and int(sent[1]) != span.start)):
                raise ConnectionError("the server sent another range than it was asked for")
            unless_sound.pop_all()
        return Reply(body, is_whole)

    def _request(self, method: str, url: str, span: range | None = None) -> aiohttp.ClientResponse:
        """Returns once the headers are there."""
        # Offsets are into the file as it is stored, and a proxy has to ask whether it has changed.
        headers = {"Accept-Encoding": "identity", "Cache-Control": "no-cache"}
        if span is not None:
            headers["Range"] = f"bytes={span.start}-{span.stop - 1}"

        async def send() -> Any:
            session = await self._fs.set_session()
            arguments = self._fs.kwargs | {"headers": headers}
            response = await session.request(method, _verbatim(url), **arguments)
            if response.status in (404, 410):
                response.close()
                raise FileNotFoundError
            if response.status != 416:  # the file is shorter, which `_size` will tell
                response.raise_for_status()
            return response

        response: aiohttp.ClientResponse = fsspec.asyn.sync(self._fs.loop, send)
        return response


class _Body:
    """A reply's bytes, which stay with the server until they are read."""

    def __init__(self, loop: Any, response: aiohttp.ClientResponse) -> None:
        self._loop = loop
        self._response = response

    def read(self, count: int) -> bytes:
        async def receive() -> bytes:
            parts, left = [], count
            while left and (part := await self._response.content.read(left)):
                parts.append(part)
                left -= len(part)
            return b"".join(parts)

        data: bytes = fsspec.asyn.sync(self._loop, receive)
        return data

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._response.release)


def _verbatim(url: str) -> yarl.URL:
    """Leaves each escape as it is written, since a signature may cover it."""
    parts = urllib.parse.urlsplit(url)
    rest = urllib.parse.urlunsplit(("", "", parts.path, parts.query, ""))
    quoted = urllib.parse.quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", rest), "%/?:@!$&'()*+,;=")
    return yarl.URL(f"{yarl.URL(f'{parts.scheme}://{parts.netloc}')}{quoted}", encoded=True)


def _size(response: aiohttp.ClientResponse) -> int | None:
    """Returns the size of the whole file, if the reply tells it."""
    if response.headers.get("Content-Encoding", "identity") not in ("", "identity"):
        return None
    if response.status not in (206, 416):
        return response.content_length
    total = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(total) if total.isdigit() else 0 if response.status == 416 else None


def _marks(response: aiohttp.ClientResponse) -> dict[str, str]:
    return {name: response.headers[name] for name in _MARKS if response.headers.get(name)}


def _has_exact_etag(response: aiohttp.ClientResponse) -> bool:
    """nginx makes its ETag of the second of the last change, which another may yet share."""
    etag = response.headers.get("ETag", "")
    if not etag or etag.startswith("W/"):
        return False
    changed_at = http_time(response.headers.get("Last-Modified"))
    if changed_at is None or not any(f"{int(changed_at):{base}}" in etag for base in "xd"):
        return True
    return (http_time(response.headers.get("Date")) or time.time()) - changed_at >= _SETTLED_SECONDS
