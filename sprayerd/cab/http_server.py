"""The HTTP server of the cab page and the tap page: static files, access control and TLS."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files
from weakref import WeakKeyDictionary

from aiohttp import web

from sprayerd.cab import access
from sprayerd.config.cab import CabConfig, is_loopback
from sprayerd.errors import SprayerError

MAX_CONNECTIONS = 128
MAX_REQUEST_BYTES = 1024
CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
PAGE_PATHS = {"index.html": "/", "learn.html": "/learn", "setup.html": "/setup"}
STATIC_FILES = {
    PAGE_PATHS.get(file.name, f"/{file.name}"): (file, content_type)
    for directory in ("cab", "export")
    for file in (files("sprayerd") / directory / "static").iterdir()
    if (content_type := CONTENT_TYPES.get(file.name.rpartition(".")[2]))
}
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def build_error_response(status: int, text: str) -> web.Response:
    return web.json_response({"error": text}, status=status)


class _ProtectedApplication:
    def __init__(self, token: str | None) -> None:
        self._token = token
        self._files = {path: (file.read_bytes(), content_type) for path, (file, content_type) in STATIC_FILES.items()}
        self._is_operator_by_transport: WeakKeyDictionary[object, bool] = WeakKeyDictionary()

    def create_application(self, routes: Sequence[web.RouteDef]) -> web.Application:
        @web.middleware
        async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
            error_response = await self._check_access(request)
            response = await handler(request) if error_response is None else error_response
            response.headers.update(HEADERS)
            return response

        application = web.Application(middlewares=[authorize_request], client_max_size=MAX_REQUEST_BYTES)
        application.add_routes([*(web.get(path, self._handle_file) for path in STATIC_FILES), *routes])
        return application

    async def _check_access(self, request: web.Request) -> web.Response | None:
        # Prevents DNS rebinding: without a token, a site could resolve its own host name to 127.0.0.1.
        host = request.headers.get("Host", "")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not self._token and not is_loopback(name):
            return build_error_response(403, "open the page as localhost or 127.0.0.1, or set cab.token_file")
        origin = request.headers.get("Origin")
        if origin not in (None, f"http://{host}", f"https://{host}"):
            return build_error_response(403, "pages from other sites may not use the sprayer")
        if request.path in STATIC_FILES:
            return None
        if self._token:
            if not access.has_token(request.headers.get("Authorization", ""), self._token):
                return build_error_response(401, "this link has no valid token: run `sprayerd cab` and scan its code")
        elif request.path != "/metrics" and not await self._is_operator(request):
            return build_error_response(403, "this user may not control the sprayer: join the daemon's group")
        # Prevents CSRF: a form cannot send this type, and a script would need a CORS preflight, which is rejected.
        if request.method == "POST" and request.content_type != "application/json":
            return build_error_response(415, "send application/json")
        return None

    async def _is_operator(self, request: web.Request) -> bool:
        if not (transport := request.transport):
            return False
        if transport not in self._is_operator_by_transport:
            client, server = (transport.get_extra_info(end) for end in ("peername", "sockname"))
            if not client:
                return False
            self._is_operator_by_transport[transport] = await asyncio.to_thread(
                access.is_operator, client[:2], server[:2]
            )
        return self._is_operator_by_transport[transport]

    async def _handle_file(self, request: web.Request) -> web.Response:
        body, content_type = self._files[request.path]
        return web.Response(body=body, content_type=content_type, charset="utf-8")


def _create_tls_context(config: CabConfig) -> ssl.SSLContext | None:
    if not config.certificate_file:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(config.certificate_file, config.key_file, password="")
    except OSError as error:
        raise SprayerError(f"cannot use {config.certificate_file} with {config.key_file}: {error}") from error
    return context


@asynccontextmanager
async def serve_routes(routes: Sequence[web.RouteDef], config: CabConfig, token: str | None) -> AsyncIterator[str]:
    """Serve `routes` and the static files, and yield the local URL. Raise OSError if the port is in use."""
    # Malformed requests and dropped connections are client errors, and would flood the journal.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    tls = await asyncio.to_thread(_create_tls_context, config)
    runner = web.AppRunner(
        _ProtectedApplication(token).create_application(routes), access_log=None, auto_decompress=False
    )
    await runner.setup()
    server = runner.server
    assert server

    def create_protocol() -> asyncio.Protocol:
        # Evict the oldest connections, so that idle ones cannot block a Disarm.
        for connection in [handler for handler in server.connections if handler.transport][: 1 - MAX_CONNECTIONS]:
            if connection.transport:
                connection.transport.abort()
        return server()

    listener = await asyncio.get_running_loop().create_server(create_protocol, config.listen, config.port, ssl=tls)
    try:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.listen, config.listen)
        host = f"[{host}]" if ":" in host else host
        yield f"{'https' if tls else 'http'}://{host}:{listener.sockets[0].getsockname()[1]}/"
    finally:
        listener.close()
