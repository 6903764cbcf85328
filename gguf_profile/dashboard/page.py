"""The page in the Dask dashboard, on the scheduler.

It is plain HTML that the browser asks for again, not a Bokeh session: it costs nothing while nobody looks, and
little while someone does.
"""

import asyncio
from collections.abc import Callable
from functools import cached_property
from importlib.resources import files
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.diagnostics.task_stream import TaskStreamPlugin
from distributed.scheduler import heartbeat_interval
from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup
from tornado import web
from tornado.httputil import HTTPServerRequest

from gguf_profile.dashboard.board import Board
from gguf_profile.report.templates import templates

PAGE = "gguf-profile"
_MOST_ROWS = 16


class Page(SchedulerPlugin):
    """Shows the newest of its clients' runs. A lasting page keeps the last one; any other goes with its clients."""

    def __init__(self, scheduler: Scheduler, prefix: str, lasting: bool) -> None:
        self.scheduler, self.lasting = scheduler, lasting
        self.boards: dict[str, Board] = {}
        self._report: tuple[Callable[[], str], asyncio.Future[str]] | None = None
        views = {"": self._shell, "-now": self._now, "-result": self._result}
        self._routes = web.Application([(f"{prefix}/{PAGE}{end}", _Handler, {"view": views[end]}) for end in views])
        scheduler.http_application.add_application(self._routes)
        scheduler.add_plugin(self, name=PAGE)

    @cached_property
    def navigation(self) -> dict[str, Any]:
        """Dask memoizes these, and every one of its pages builds its navigation from this same list."""
        from distributed.dashboard.scheduler import template_variables

        variables: dict[str, Any] = template_variables(self.scheduler)
        variables["pages"].append(PAGE)
        return variables

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client not in self.boards:
            return
        self.boards[client].over = True
        if not self.lasting:
            del self.boards[client]
        if not self.boards:
            self.navigation["pages"].remove(PAGE)
            scheduler.http_application.applications.remove(self._routes)
            scheduler.remove_plugin(PAGE)

    @property
    def _board(self) -> Board | None:
        return next(reversed(self.boards.values()), None)

    async def _shell(self) -> str:
        dask = Environment(loader=FileSystemLoader(str(files("distributed") / "http" / "templates")))
        content = templates.get_template("live.html").render(page=PAGE, now=Markup(await self._now()))
        return dask.get_template("simple.html").render(self.navigation, plot_div=content)

    async def _now(self) -> str:
        board = self._board
        rows = board.rows(self.scheduler.workers) if board and not board.over else []
        return templates.get_template("now.html").render(
            page=PAGE,
            board=board,
            key=id(board),
            rows=rows,
            most_rows=_MOST_ROWS,
            seconds=max(1, heartbeat_interval(len(rows))),
        )

    async def _result(self) -> str:
        """Drawn at the first look, in a thread, so that the scheduler keeps answering."""
        if not (report := self._board and self._board.report):
            return await self._now()
        if self._report is None or self._report[0] is not report:
            self._report = report, asyncio.ensure_future(asyncio.to_thread(report))
        return await self._report[1]


class _Handler(web.RequestHandler):
    def initialize(self, view: Callable[[], Any]) -> None:
        self._view = view

    async def get(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.write(await self._view())


class _DasksPages(web.Application):
    """Stands in for Dask's own pages until one is asked for, since loading Bokeh is a fifth of a short run."""

    def __init__(self, page: Page) -> None:
        super().__init__()
        self._page = page

    def find_handler(self, request: HTTPServerRequest, **kwargs: Any) -> Any:
        from distributed.dashboard.scheduler import connect

        scheduler = self._page.scheduler
        routing = scheduler.http_application
        routing.applications = [other for other in routing.applications if other is not self]
        _ = self._page.navigation
        connect(routing, scheduler.http_server, scheduler, prefix="/")
        return routing.find_handler(request, **kwargs)


def serve(scheduler: Scheduler) -> None:
    """Give a scheduler of our own, which was started with no dashboard, the page and Dask's."""
    scheduler.http_application.add_application(_DasksPages(Page(scheduler, "", lasting=True)))
    # Dask would begin to record the task stream only when it is first viewed.
    scheduler.add_plugin(TaskStreamPlugin(scheduler))


def _page(scheduler: Scheduler) -> Page | None:
    """None where the scheduler's owner has turned its dashboard off."""
    if PAGE not in scheduler.plugins:
        for application in scheduler.http_application.applications:
            if "/status" in getattr(application, "app_paths", ()):
                _ = Page(scheduler, application.prefix, lasting=False).navigation
                break
    page: Page | None = scheduler.plugins.get(PAGE)  # type: ignore[assignment]
    return page


def show(client: str, board: Board, dask_scheduler: Scheduler) -> None:
    if page := _page(dask_scheduler):
        others = {other: kept for other, kept in page.boards.items() if other != client and not page.lasting}
        page.boards = others | {client: board}


def tell(client: str, method: Callable[..., None], *arguments: object, dask_scheduler: Scheduler) -> None:
    """Call a method of the client's board."""
    page = dask_scheduler.plugins.get(PAGE)
    if isinstance(page, Page) and client in page.boards:
        method(page.boards[client], *arguments)


def leave(client: str, dask_scheduler: Scheduler) -> None:
    if page := dask_scheduler.plugins.get(PAGE):
        page.remove_client(dask_scheduler, client)
