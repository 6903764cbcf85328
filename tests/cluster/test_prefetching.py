"""`prefetch --cluster` reads on every node, and reports each."""

import contextlib

from gguf_profile.report.prefetch import nodes_text
from gguf_profile.storage.prefetch import NodePrefetch
from gguf_profile.units import GIB
from tests.support.hosts import Fabric, Network


def test_each_node_is_reported_and_one_that_fails_holds_up_no_other(cli, model, slow_storage):
    path = slow_storage(model.path)
    with contextlib.closing(Network(2)) as network:
        fabric = Fabric(cli, network)
        fabric.join(1, "--devices", 2)
        fabric.join(2, setup=f"mount -t tmpfs tmpfs {path.parent}")
        fabric.ready()
        report = cli("prefetch", path, "--cluster", "keys", "--json", prefix=network.on(0), status=1).json
    first, second = report["nodes"]
    assert (report["complete"], first["host"], second["host"]) == (False, "node1", "node2")
    assert (first["complete"], first["done_bytes"], first["error"]) == (True, model.files[0].bytes, None)
    assert first["read_bytes"] > 0.9 * model.files[0].bytes
    assert "No such file" in second["error"]


def test_the_table_of_nodes():
    nodes = [
        NodePrefetch("gpu1", ("m",), 4 * GIB, 4 * GIB, 2 * GIB, 2.0),
        NodePrefetch("gpu2", ("m",), 4 * GIB, GIB, 0, 1.0, note="Stopped."),
        *(NodePrefetch(host, error="Gone.") for host in ("gpu3", "gpu4")),
    ]
    assert [" ".join(line.split()) for line in nodes_text(nodes, ["Missing: gpu5."], 100).splitlines() if line] == [
        "node status cached of read time rate",
        "gpu1 ok 4 GiB 4 GiB 2 GiB 2.00 s 1.07 GB/s",
        "gpu2 partial 1 GiB 4 GiB 1 GiB 1.00 s 1.07 GB/s",
        "gpu3 failed",
        "gpu4 failed",
        "gpu2: Stopped.",
        "gpu3, gpu4: Gone.",
        "Missing: gpu5.",
    ]
