"""MONAI Label's server, closed to other web pages. By default, any page that the user visits may read the scans."""

from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from monailabel.app import app


@app.middleware("http")
async def refuse_other_origins(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
    origin = request.headers.get("origin")
    if origin is not None and urlsplit(origin).netloc != request.headers.get("host"):
        return JSONResponse({"detail": "Requests from other web pages are refused."}, 403)
    return await respond(request)
