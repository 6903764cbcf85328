"""The cache is filled as a plain read fills it, whatever ran before."""

import time

import numpy as np
import pytest

import gguf_profile
from gguf_profile.errors import ProfileError
from gguf_profile.measure.cache import FILLED_EARLIER
from gguf_profile.ops import merge_ranges, range_bytes
from gguf_profile.storage import page_cache
from gguf_profile.storage.fill import fill
from gguf_profile.units import MIB
from tests.support import slowfs


@pytest.fixture(scope="module")
def large(disk):
    return gguf_profile.synthesize(disk / "fill.gguf", "64MiB")


def spans(*mebibytes):
    return np.array(mebibytes).reshape(-1, 2) * MIB


def filled(model, shares, seconds=None):
    return merge_ranges([np.array(list(fill(model, shares, seconds)))])


def test_each_byte_is_read_once(large):
    shares = [spans(1, 9, 20, 30), spans(5, 25), spans(), spans(0, 40)]
    assert sum(end - begin for begin, end in fill(large, [share.astype(np.int64) for share in shares])) == 40 * MIB


def test_every_share_has_a_part_when_time_runs_out(large):
    assert np.array_equal(filled(large, [spans(0, 30), spans(30, 60)], 1e-9), spans(0, 1, 30, 31))


def test_latency_is_hidden(large, slow_storage):
    remote = gguf_profile.read_model(slow_storage(large.path, slowfs.Profile(50_000, 1100)))
    begun = time.monotonic()
    assert range_bytes(filled(remote, [spans(0, 60)])) == 60 * MIB
    # A plain read takes 12 s.
    assert time.monotonic() - begun < 4
    assert page_cache.resident_fraction(remote, spans(0, 60)) == 1


def test_a_read_error_is_named(large, slow_storage):
    remote = gguf_profile.read_model(slow_storage(large.path, fail_from=8 * MIB))
    with pytest.raises(ProfileError, match=r"fill\.gguf cannot be read at byte [78],.*: Input/output error"):
        filled(remote, [spans(0, 60)])


def test_warm_passes_do_not_inherit_the_folios_of_a_cold_one(cli, large):
    """Reads at random places leave small folios, where the filesystem has any others."""
    page_cache.evict(large)
    filled(large, [spans(0, 64)])
    plain_ns = page_cache.map_ns_per_page(large, spans(0, 64))
    load = ("--pattern", "pipelined", "--source", "buffered", "--threads", 16, "--chunk-size", "16K", "--repeats", 1)
    result = cli("run", large.path, *load, "--json")
    data = gguf_profile.open_run(result.json["stores"][0]).dataset().isel(device=0)
    assert "untimed" in result.err
    assert data.filled_by.values.tolist() == ["", "run"]
    assert 0 < data.map_ns_per_page.values[1] < 2.5 * plain_ns + 50
    assert FILLED_EARLIER not in result.json["notes"]
