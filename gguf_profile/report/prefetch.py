"""What `prefetch` has done, as text and JSON."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gguf_profile.report.layout import paragraph, sections, shown, table
from gguf_profile.text import counted, listed
from gguf_profile.units import format_seconds, format_size, three_digits

if TYPE_CHECKING:
    from gguf_profile.storage.prefetch import NodePrefetch

_UNSEEN = "What was cached before cannot be seen by this user or on this filesystem, so the rate includes it."


def node_json(node: "NodePrefetch") -> dict[str, Any]:
    derived = {"read_bytes": node.read_bytes, "gb_per_s": node.gb_per_s, "complete": node.complete}
    return dataclasses.asdict(node) | derived


def node_text(node: "NodePrefetch", width: int) -> str:
    size = format_size(node.total_bytes)
    amount = f"All {size}" if node.complete else f"{format_size(node.done_bytes)} of {size}"
    text = f"{amount} in {counted(len(node.files), 'file')} is cached"
    if node.gb_per_s is None:
        text += ". Nothing had to be read."
    elif node.read_bytes is None:
        text += f", after {format_seconds(node.seconds)}: {_rate(node.gb_per_s)}. {_UNSEEN}"
    else:
        text += f". Read {format_size(node.read_bytes)} in {format_seconds(node.seconds)}: {_rate(node.gb_per_s)}."
    return "\n".join(paragraph(f"{text} {node.note or ''}", width))


def nodes_text(nodes: Sequence["NodePrefetch"], notes: Sequence[str], width: int) -> str:
    rows = [["node", "status", "cached", "of", "read", "time", "rate"]]
    hosts = defaultdict(list)
    for node in nodes:
        status = "failed" if node.error else "ok" if node.complete else "partial"
        sizes = (shown(size, format_size) for size in (node.done_bytes, node.total_bytes, node.read_bytes))
        figures = [*sizes, format_seconds(node.seconds), _rate(node.gb_per_s) if node.gb_per_s else ""]
        rows.append([node.host, status, *(figures if node.files else [""] * len(figures))])
        for remark in filter(None, (node.error, node.note, node.read_bytes is None and _UNSEEN)):
            hosts[remark].append(node.host)
    remarks = [*(f"{listed(names)}: {remark}" for remark, names in hosts.items()), *notes]
    return sections(table("<<>>>>>", rows), *(paragraph(remark, width) for remark in remarks))


def _rate(gb_per_s: float) -> str:
    return f"{three_digits(gb_per_s)} GB/s"
