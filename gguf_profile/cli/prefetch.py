"""The prefetch command. With a command after --, `prefix` takes over before this is loaded."""

from typing import Any

import click

from gguf_profile.api.prefetching import prefetch as prefetch_models
from gguf_profile.cli.common import StderrProgress, json_option, show, width
from gguf_profile.errors import UsageError
from gguf_profile.report.prefetch import node_json, node_text, nodes_text


class _WithoutCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args and {"-h", "--help"}.isdisjoint(args[: args.index("--")]):
            raise UsageError(
                "A command follows --, and only models come before it: gguf-profile prefetch [MODEL…] -- COMMAND…"
            )
        return super().parse_args(ctx, args)


@click.command(cls=_WithoutCommand)
@click.argument("models", metavar="[MODEL…] [-- COMMAND…]", nargs=-1)
@click.option("--cluster", metavar="DIR", help="On every node of the cluster that `cluster start DIR` began.")
@click.option("--scheduler", metavar="ADDRESS", help="On every node of a Dask cluster that you already have.")
@click.option("--nodes", metavar="NAMES", help="Only on these nodes, such as gpu[01-04],gpu09.")
@click.option("--exclude", metavar="NAMES", help="Leave these nodes out.")
@click.option("--wait", metavar="TIME", help="How long to wait for a cluster and its workers. Default: 60s.")
@click.option("--stall-timeout", metavar="TIME", help="Give up on a read that hangs for this long. Default: 120s.")
@json_option
@click.pass_obj
def prefetch(stderr: StderrProgress, /, models: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Read a model into the page cache, as fast as its storage allows.

    With a command, start it at once and read ahead of it: gguf-profile prefetch -- llama-server -m MODEL.gguf
    """
    result = prefetch_models(*models, progress=stderr.progress, **options)
    nodes = result.nodes

    def text() -> str:
        on_cluster = options["cluster"] or options["scheduler"]
        return nodes_text(nodes, result.notes, width()) if on_cluster else node_text(nodes[0], width())

    summary = {"complete": result.complete, "seconds": result.seconds, "notes": result.notes}
    show(as_json, lambda: summary | {"nodes": [node_json(node) for node in nodes]}, text)
    return int(result.failed)


COMMANDS = (prefetch,)
