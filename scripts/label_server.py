"""MONAI Label's server with two guards.

By default, any page that the user visits may read the scans, and a request to train may hold code.
"""

import json
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from monailabel.app import app


@app.middleware("http")
async def guard(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
    origin = request.headers.get("origin")
    if origin is not None and urlsplit(origin).netloc != request.headers.get("host"):
        return JSONResponse({"detail": "Requests from other web pages are refused."}, 403)
    training = request.method == "POST" and "train" in request.url.path.split("/")
    if training and (text := _config_text(await request.body())):
        return JSONResponse({"detail": f"A request to train takes plain values only, not {text}."}, 400)
    return await respond(request)


def _config_text(body: bytes) -> str | None:
    """What MONAI's config parser would run, or read from another file."""
    found: list[str] = []

    def check(options: dict[str, Any]) -> dict[str, Any]:
        for key, value in options.items():
            special = isinstance(value, list) or (isinstance(value, str) and value.startswith(("$", "@", "%")))
            if special or key in ("_target_", "bundle_path") or (key == "run_id" and value not in ("", "run", None)):
                found.append(f"{key}={value!r}")
        return options

    try:
        json.loads(body or b"null", object_hook=check)
    except ValueError:
        return "text that is not JSON"
    return found[0] if found else None
