"""The routes."""

import asyncio
import contextlib
import functools
import json
import logging
import os
import signal
import socket
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from importlib import resources

from aiohttp import web
from aiohttp.http import HttpProcessingError

from rnnlm.corpus.text import to_bytes
from rnnlm.errors import UserError, is_out_of_memory
from rnnlm.generation.model import Model
from rnnlm.generation.stream import Stream
from rnnlm.limits import MAX_OPEN_REQUESTS, MAX_REQUEST_BYTES
from rnnlm.server import protocol
from rnnlm.server.access import Access, RefusedError
from rnnlm.server.protocol import Fields
from rnnlm.server.store import Store
from rnnlm.server.worker import Job, Worker

log = logging.getLogger(__name__)

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_json = functools.partial(
    web.json_response, dumps=functools.partial(json.dumps, ensure_ascii=False)
)

PATIENCE_SECONDS = 30  # with a client that sends or reads nothing
_SHUTDOWN_SECONDS = 2
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": 'Basic realm="rnnlm"'}, 503: {"Retry-After": "1"}}


async def serve(model: Model, store: Store, access: Access, host: str, port: int) -> None:
    """Until a signal comes."""
    stop = asyncio.Event()
    with contextlib.suppress(NotImplementedError):  # on Windows, Ctrl-C cancels this task
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with contextlib.closing(Worker(model, store)) as worker:
        server = web.Server(
            _Routes(model, worker, access).handle, handler_cancellation=True, access_log=None,
            auto_decompress=False, logger=_quiet_logger(),
        )  # fmt: skip
        runner = web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_SECONDS)
        await runner.setup()
        try:
            await _listen(runner, host, port)
            log.info("Conversations are kept in %s. Ctrl-C stops.", store.path)
            await stop.wait()
        finally:
            await runner.cleanup()


async def _listen(runner: web.ServerRunner, host: str, port: int) -> None:
    try:
        await web.TCPSite(runner, host, port, backlog=2 * MAX_OPEN_REQUESTS).start()
    except (OSError, UnicodeError) as error:
        is_unknown = isinstance(error, socket.gaierror | UnicodeError)
        cause = "no such address" if is_unknown else os.strerror(getattr(error, "errno", 0) or 0)
        raise UserError(
            f"cannot listen on {host} port {port}: {cause}; change --port or --host"
        ) from error
    address, port = runner.addresses[0][:2]
    log.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)


def _quiet_logger() -> logging.Logger:
    """aiohttp logs each request that is not HTTP, which it has already answered with a 400."""
    logger = log.getChild("http")
    logger.addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    return logger


class _Routes:
    def __init__(self, model: Model, worker: Worker, access: Access) -> None:
        self._model, self._worker, self._access, self._open = model, worker, access, 0
        self._routes: dict[str, tuple[tuple[str, ...], Handler]] = {
            "/": (("GET", "HEAD"), _file("page.html", "text/html")),
            "/page.js": (("GET", "HEAD"), _file("page.js", "text/javascript")),
            "/put": (("POST",), self._put),
            "/get": (("POST",), self._get),
            "/generate": (("POST",), self._generate),
        }

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._open += 1
        try:
            self._access.check(request.headers)
            if request.path not in self._routes:
                raise RefusedError(404, "no such path; there are /, /put, /get and /generate")
            methods, handler = self._routes[request.path]
            if request.method not in methods:
                return _error(405, f"use {methods[0]}", Allow=", ".join(methods))
            if self._open > MAX_OPEN_REQUESTS:
                raise RefusedError(503, f"{MAX_OPEN_REQUESTS} requests are open; try again")
            return await handler(request)
        except RefusedError as error:
            return _error(error.status, str(error))
        except UserError as error:
            return _error(400, protocol.in_fields(error))
        except sqlite3.Error as error:
            return _error(503, f"the store failed, and the key is unchanged: {error}")
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return _error(503, "out of memory; try again")
        finally:
            self._open -= 1

    async def _put(self, request: web.BaseRequest) -> web.StreamResponse:
        await self._finish(protocol.put(await _fields(request), self._model))
        return _json({"result": "ok"})

    async def _get(self, request: web.BaseRequest) -> web.StreamResponse:
        fields = await _fields(request)
        strips = fields.get("strip_ending_token", True)
        stream = await self._finish(protocol.get(fields, self._model))
        text = to_bytes(stream.take()) + (b"" if strips else stream.ending)
        return _json({"result": "ok", "text": text.decode(errors="replace")})

    async def _generate(self, request: web.BaseRequest) -> web.StreamResponse:
        job = protocol.generate(await _fields(request), self._model)
        response = web.StreamResponse(headers=_PAGE_HEADERS)
        response.content_type, response.charset = "text/plain", "utf-8"
        with self._submitted(job):
            event = await job.events.get()
            if isinstance(event, Exception):
                raise event
            with contextlib.suppress(ConnectionError, TimeoutError):
                await response.prepare(request)
                while isinstance(event, str):
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        await response.write(to_bytes(event).decode(errors="replace").encode())
                    event = await job.events.get()
            if not isinstance(event, Stream) and request.transport:
                request.transport.abort()  # so that cut text does not pass for whole
        return response

    async def _finish(self, job: Job) -> Stream:
        with self._submitted(job):
            event = await job.events.get()
        if isinstance(event, Exception):
            raise event
        assert isinstance(event, Stream)
        return event

    @contextlib.contextmanager
    def _submitted(self, job: Job) -> Iterator[None]:
        self._worker.submit(job)
        try:
            yield
        finally:
            if not job.is_over:
                self._worker.abandon(job)


async def _fields(request: web.BaseRequest) -> Fields:
    too_large = f"the body is over the limit of {MAX_REQUEST_BYTES:,} bytes"
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise RefusedError(413, too_large)
    if request.headers.get("Expect", "").lower() == "100-continue":  # curl would wait a second
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0
    body = bytearray()
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            while block := await request.content.readany():
                body += block
                if len(body) > MAX_REQUEST_BYTES:
                    raise RefusedError(413, too_large)
    except TimeoutError as error:
        raise RefusedError(408, f"the body took over {PATIENCE_SECONDS} s to arrive") from error
    except web.RequestPayloadError as error:
        raise RefusedError(400, "the body's chunks or length are malformed") from error
    return Fields(bytes(body))


def _file(name: str, kind: str) -> Handler:
    text = resources.files(__package__).joinpath(name).read_text("utf-8")

    async def send(_: web.BaseRequest) -> web.StreamResponse:
        return web.Response(text=text, content_type=kind, headers=_PAGE_HEADERS)

    return send


def _error(status: int, cause: str, **headers: str) -> web.Response:
    document = {"result": "error", "error": cause}
    return _json(document, status=status, headers=_ERROR_HEADERS.get(status, {}) | headers)
