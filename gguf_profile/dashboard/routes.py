"""What a scheduler of our own answers over HTTP.

Its port has no password, and Dask has routes that start benchmarks on the workers, sample their stacks, fetch their
logs, retire them or proxy to them. So Dask's routing is replaced, and only what is listed here is served.
"""

import logging
from functools import cached_property
from typing import Any

from distributed import Scheduler
from tornado import routing, web
from tornado.httputil import HTTPServerRequest

from gguf_profile import dask_internals
from gguf_profile.dashboard.page import PAGE, LivePage

# Each of these draws from what the scheduler holds, and sends nothing to a worker.
_PAGES = ("status", "workers", "tasks", "system")
_PLOTS = {
    "individual-cpu": "CPU",
    "individual-task-stream": "Task Stream",
    "individual-workers-disk": "Workers Disk",
    "individual-workers-memory": "Workers Memory",
    "individual-workers-network": "Workers Network",
}
_LINKS = {"pages": [*_PAGES, PAGE], "plots": [{"url": url, "name": name} for url, name in _PLOTS.items()]}
_CLOSED = f"This dashboard has only the pages that cannot disturb a measurement. See /{PAGE}.\n"


class _Text(web.RequestHandler):
    def initialize(self, status: int, text: str) -> None:
        self._answer = status, text

    def prepare(self) -> None:
        self.set_status(self._answer[0])
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(self._answer[1])


class _Router(routing.Router):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._closed = web.Application([(".*", _Text, {"status": 404, "text": _CLOSED})])
        plain: list[Any] = [
            ("/", web.RedirectHandler, {"url": PAGE, "permanent": False}),
            ("/health", _Text, {"status": 200, "text": "ok"}),
            ("/statics/(.*)", web.StaticFileHandler, {"path": dask_internals.STATIC_FILES}),
        ]
        self.applications = [web.Application(plain)]

    @cached_property
    def _dasks_pages(self) -> web.Application:
        """Made when one is first asked for, since loading Bokeh is a fifth of a short run."""
        return dask_internals.bokeh_pages(self._scheduler, [*_PAGES, *_PLOTS], _LINKS)

    def find_handler(self, request: HTTPServerRequest, **kwargs: Any) -> Any:
        bokehs = request.path.lstrip("/").partition("/")[0] in (*_PAGES, *_PLOTS, "static")
        for application in [self._dasks_pages] if bokehs else self.applications:
            handler = application.find_handler(request, **kwargs)
            if handler.handler_class is not web.ErrorHandler:
                return handler
        return self._closed.find_handler(request, **kwargs)


def serve(scheduler: Scheduler) -> None:
    """Call this before the scheduler starts."""
    router = _Router(scheduler)
    dask_internals.replace_routes(scheduler, router)
    try:
        LivePage(scheduler, router.applications, "", _LINKS, lasting=True)
        dask_internals.record_task_stream(scheduler)
    except Exception:
        logging.getLogger(__name__).exception("The dashboard page cannot be shown, and runs go on without it")
