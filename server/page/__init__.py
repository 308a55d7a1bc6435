"""The chat page: the files in this folder, served as they are."""

from importlib.resources import files

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

MEDIA_TYPES = {
    "index.html": "text/html",
    "style.css": "text/css",
    "icon.svg": "image/svg+xml",
    **dict.fromkeys(["api.js", "chat.js", "markdown.js", "reply.js"], "text/javascript"),
}
HEADERS = {
    # With trusted types and no policy for them, the browser itself refuses to parse any string as HTML.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def send_file(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if name not in MEDIA_TYPES:
        raise HTTPException(404)
    return Response(files(__name__).joinpath(name).read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[name])


ROUTES = [Route("/", send_file), Route("/static/{name}", send_file)]
