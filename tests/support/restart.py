"""A middleware, by which POST /start repeats PoC's start-up in a running server."""

from starlette.responses import JSONResponse

FLAG = f"--middleware={__name__}.middleware"


async def middleware(request, call_next):
    if request.url.path != "/start":
        return await call_next(request)
    await request.app.state.poc.start()
    return JSONResponse({})
