"""The HTTP paths."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from server.body import read_body
from server.dialects import chat, completions, openai, tokens
from server.errors import ApiError
from server.events import GenerationRequest
from server.generation import Dispatcher, Generation
from server.metrics import Metrics
from server.model import ServedModel
from server.reply import Reply, Writer, json_response

INLINE_BODY_BYTES = 4096  # a larger body takes over a millisecond to tokenize, so a thread does it

Result = TypeVar("Result")


class Service:
    """What the paths share. The model is None while it loads."""

    def __init__(self, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self.dispatcher = dispatcher
        self.metrics = metrics
        self.model: ServedModel | None = None

    def ready_model(self) -> ServedModel:
        if self.dispatcher.refusal:
            raise self.dispatcher.refusal
        if self.model is None:
            raise ApiError("The model is still loading.", code="model_loading", status=503)
        return self.model

    async def translate(self, request: Request, dialect: Callable[[bytes, ServedModel], Result]) -> Result:
        model = self.ready_model()
        body = await read_body(request)
        return dialect(body, model) if len(body) <= INLINE_BODY_BYTES else await asyncio.to_thread(dialect, body, model)

    async def generate(
        self, request: Request, dialect: Callable[[bytes, ServedModel], tuple[GenerationRequest, Writer]]
    ) -> Response:
        translated, writer = await self.translate(request, dialect)
        return Reply(self.dispatcher, Generation(translated, self.ready_model().prompter.vocabulary), writer)


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, error_response)

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        return await service.generate(request, chat.translate)

    @app.post("/v1/completions")
    async def create_completion(request: Request) -> Response:
        return await service.generate(request, completions.translate)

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

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.dispatcher.refusal:
            raise service.dispatcher.refusal
        return json_response({"status": "alive"})

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> Response:
        service.ready_model()
        return json_response({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


async def error_response(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = ApiError(f"{error.detail}: {request.method} {request.scope['path']}", status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError("The server failed on this request.", status=500)
    response = json_response(openai.error_body(error), error.status)
    response.headers.update(headers or {})
    return response
