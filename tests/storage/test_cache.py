"""Cold and warm are labelled by what was measured, also for a user who does not own the model."""

import dataclasses
import mmap
import os
import resource
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import gguf_profile
from gguf_profile.errors import ProfileError
from gguf_profile.measure.cache import FILLED_EARLIER
from gguf_profile.storage import page_cache, residency
from tests.support import slowfs

NOBODY = 65534
MAP_LOCKED = 0x2000


@pytest.fixture(scope="module")
def large(disk):
    return gguf_profile.synthesize(disk / "large.gguf", "64MiB")


def whole(model):
    return np.array([[0, model.files[0].bytes]])


def seen_at(model, path):
    return dataclasses.replace(model, files=(model.files[0]._replace(path=path),))


def read_first(model, share):
    with model.path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        file.read(int(model.files[0].bytes * share))


@pytest.mark.parametrize(("share", "label"), [(0, "cold"), (0.5, "partial"), (1, "warm")])
def test_residency(large, user, share, label):
    page_cache.evict(large)
    read_first(large, share)
    fraction = page_cache.resident_fraction(large, whole(large))
    assert fraction == pytest.approx(share, abs=0.02)
    assert page_cache.cache_label(fraction) == label


def test_probe_leaves_a_small_file_cold(model, user):
    page_cache.evict(model)
    assert [page_cache.resident_fraction(model, whole(model)) for _ in range(5)] == [0] * 5


@pytest.fixture(params=["owner", "stranger"])
def user(request, monkeypatch):
    """The kernel answers `mincore` for one, and the other must fault pages in."""
    if request.param == "stranger":
        monkeypatch.setattr(residency, "cached_bytes", lambda *_: 1)
    return request.param


def test_probe_of_slow_storage_waits_for_few_requests_in_turn(large, slow_storage, user):
    remote = gguf_profile.read_model(slow_storage(large.path, slowfs.Profile(100_000, 1100)))
    page_cache.evict(remote)
    before, begun = slowfs.served(remote.path.parent)[0], time.monotonic()
    assert page_cache.resident_fraction(remote, whole(remote)) == 0
    # One after another, they would take 25 s.
    assert time.monotonic() - begun < 5
    assert (slowfs.served(remote.path.parent)[0] == before) == (user == "owner")


def test_probe_needs_no_thread(large, user, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    page_cache.evict(large)
    read_first(large, 0.5)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert page_cache.resident_fraction(large, whole(large)) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("user", ["stranger"], indirect=True)
def test_probe_names_a_read_error(large, slow_storage, user):
    remote = gguf_profile.read_model(slow_storage(large.path, fail_from=32 << 20))
    with pytest.raises(ProfileError, match=r"large\.gguf cannot be read at byte .*: Input/output error"):
        page_cache.resident_fraction(remote, whole(remote))


def test_probe_names_a_file_that_was_truncated(model, disk):
    cut = gguf_profile.read_model(shutil.copy(model.path, disk / "cut.gguf"))
    os.truncate(cut.path, 1 << 20)
    with pytest.raises(ProfileError, match=r"cut\.gguf changed size during the run, from .* to 1,048,576 bytes"):
        page_cache.resident_fraction(cut, whole(cut))


def test_a_cache_that_cannot_be_seen_is_unknown(model, slow_storage, monkeypatch):
    uncached = seen_at(model, slow_storage(model.path, direct_io=1))
    assert page_cache.resident_fraction(uncached, whole(model)) is None
    assert "direct_io" in page_cache.why_unseen(uncached)
    with monkeypatch.context() as patch:
        patch.setattr(page_cache, "filesystem", lambda _: "gpfs")
        assert page_cache.resident_fraction(model, whole(model)) is None
    monkeypatch.setattr(resource, "getrusage", lambda _: resource.struct_rusage([0] * 16))
    assert page_cache.resident_fraction(model, whole(model)) is None


def test_a_cache_that_is_dropped_at_each_open_is_told_from_one_that_is_kept(model, slow_storage, user):
    assert page_cache.dropped_at_open(seen_at(model, slow_storage(model.path, no_keep=1)))
    assert not page_cache.dropped_at_open(seen_at(model, slow_storage(model.path)))


def test_model_just_written_is_evicted(model, disk):
    fresh = gguf_profile.read_model(shutil.copy(model.path, disk / "fresh.gguf"))
    page_cache.evict(fresh)
    assert page_cache.resident_fraction(fresh, whole(fresh)) == 0


def test_labels_for_a_user_who_does_not_own_the_model(cli, large, disk, as_root, stranger):
    theirs = Path(shutil.copy(large.path, disk / "theirs.gguf"))
    os.chown(theirs, NOBODY, NOBODY)
    theirs.chmod(0o444)
    # The trap is armed: the kernel tells this user that an evicted file is resident.
    page_cache.evict(gguf_profile.read_model(theirs))
    script = (
        "import ctypes, mmap, sys, numpy; file = open(sys.argv[1]); pages = ctypes.create_string_buffer(1000);"
        "at = numpy.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), 'u1');"
        "ctypes.CDLL(None).mincore(ctypes.c_void_p(at.ctypes.data), 4096000, pages); print(sum(pages.raw))"
    )
    assert cli("-c", script, theirs, command=[sys.executable], prefix=stranger).out == "1000\n"

    report = cli("run", theirs, "--devices", 2, "--cold-repeats", 2, "--repeats", 1, "--json", prefix=stranger).json
    assert [(one["cache"], one["resident_fraction"]) for one in report["passes"]] == [
        ("cold", 0),
        ("cold", 0),
        ("warm", 1),
    ]
    read = gguf_profile.open_run(report["stores"][0]).dataset().storage_bytes.sum("device").values
    assert (read[:2] >= 0.99 * large.tensor_bytes).all()
    assert read[2] < 0.01 * large.tensor_bytes


def test_a_fill_that_the_time_limit_ends_sets_the_sample(cli, large, slow_storage):
    remote = slow_storage(large.path, slowfs.Profile(100, 20))
    load = ("--pattern", "llama.cpp", "--devices", 2, "--time-limit", "400ms", "--verify")
    result = cli("run", remote, *load, "--cache", "warm", "--repeats", 1, "--json")
    (measured,) = result.json["passes"]
    assert (result.json["sample"], measured["cache"], measured["verified"]) == (True, "warm", True)
    assert 0 < measured["bytes"] <= measured["file_bytes"] < large.tensor_bytes / 3
    assert "untimed" in result.err


def test_cold_is_left_out_while_another_process_maps_the_model(cli, model):
    with model.path.open("rb") as file:
        # Locked, since some virtual machines reclaim idle pages even where they are mapped.
        mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE | MAP_LOCKED, mmap.PROT_READ)
    with mapping:
        report = cli("run", model.path, "--repeats", 1, "--json").json
        assert [one["cache"] for one in report["passes"]] == ["warm"]
        reason = gguf_profile.open_run(report["stores"][0]).dataset().attrs["left_out"]["cold"]
        assert {f"Cold passes were left out: {reason}.", FILLED_EARLIER} <= set(report["notes"])
        assert all(words in reason for words in (f"process {os.getpid()}", "a copy"))
        assert "No pass could run" in cli("run", model.path, "--cache", "cold", status=1).error


def test_warm_is_left_out_where_the_model_cannot_stay_in_memory(cli, disk, standin, small_cgroup):
    big = gguf_profile.synthesize(disk / "big.gguf", "600MiB")
    report = cli(
        "run",
        big.path,
        "--json",
        env=standin.env(1, fast=1) | {"GGUF_PROFILE_SYSROOT": "/"},
        prefix=small_cgroup(750 << 20),
    ).json
    big.path.unlink()
    assert [one["cache"] for one in report["passes"]] == ["cold"]
    assert any("Warm passes were left out" in note and "its cgroup" in note for note in report["notes"])
