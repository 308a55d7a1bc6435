"""The HTTP paths."""

import asyncio
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from server import page
from server.access import Access, Guard
from server.dialects import chat, completions, messages, messages_writer, openai, responses, tokens
from server.errors import ApiError, hung_up
from server.openapi import describe
from server.reply import json_response
from server.request_log import RequestLog
from server.service import Service
from server.settings import Settings

ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def create_app(service: Service, access: Access, settings: Settings) -> ASGIApp:
    """The paths inside their middleware, innermost first."""
    app: ASGIApp = Guard(_create_paths(service), access, error_response)
    if access.origins:
        app = CORSMiddleware(
            app,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["retry-after", "x-request-id"],
        )
    return RequestLog(app, service.metrics, settings.log_format == "json")


def _create_paths(service: Service) -> FastAPI:
    app = FastAPI(version=version("tokenmill"), openapi_url=None, routes=list(page.ROUTES))
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, error_response)

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        return await service.generate(request, chat.translate)

    @app.post("/v1/completions")
    async def create_completion(request: Request) -> Response:
        return await service.generate(request, completions.translate)

    @app.post("/v1/responses")
    async def create_response(request: Request) -> Response:
        return await service.generate(request, responses.translate)

    @app.post("/v1/messages")
    async def create_message(request: Request) -> Response:
        return await service.generate(request, messages.translate)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return json_response(await service.translate(request, messages.count_tokens))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return json_response(await service.translate(request, tokens.tokenize))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return json_response(await service.translate(request, tokens.detokenize))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [openai.describe_model(service.ready_model())]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        model = service.ready_model()
        model.check_name(name)
        return json_response(openai.describe_model(model))

    @app.get("/health")
    @app.head("/health")
    async def health() -> Response:
        service.check_alive()
        return json_response({"status": "alive"})

    @app.get("/ready")
    @app.head("/ready")
    async def ready() -> Response:
        service.ready_model()
        return json_response({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(await asyncio.to_thread(describe, app))

    return app


async def error_response(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = ApiError(f"{error.detail}: {request.method} {request.scope['path']}", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = hung_up()
    elif not isinstance(error, ApiError):
        error = ApiError("The server failed on this request.", status=500)
    dialect = messages_writer if request.scope["path"].startswith("/v1/messages") else openai
    response = json_response(dialect.error_body(error), error.status)
    response.headers.update(headers or ERROR_HEADERS.get(error.status, {}))
    # A traceback holds the request's body, in a cycle that only a full collection would free.
    error.__traceback__ = error.__cause__ = error.__context__ = None
    request.state.error = error
    return response
