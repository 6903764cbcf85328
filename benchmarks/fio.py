"""fio, reading a whole file from storage. It throws the bytes away, where a load goes on to copy them."""

import json
import os
import statistics

from benchmarks.harness import interleaved, output_of

JOBS = [
    f"--ioengine={engine} --bs={size} --iodepth={depth} --numjobs={jobs}"
    for engine, size, depth, jobs in (
        ("io_uring", "1M", 16, 1),
        ("io_uring", "2M", 8, 1),
        ("libaio", "2M", 4, 2),
        ("libaio", "4M", 16, 1),
        ("libaio", "512K", 64, 1),
        ("psync", "2M", 1, 8),
        ("psync", "4M", 1, 16),
    )
]
# Buffers on transparent huge pages, without which direct reads are split into small requests.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_TRIAL_BYTES = 1 << 30


def read_gb_per_s(path, job: str, most_bytes: int | None = None) -> float:
    share = min(path.stat().st_size, most_bytes or 1 << 62) // int(job.rpartition("=")[2]) >> 22 << 22
    fixed = "--name=read --readonly --rw=read --direct=1 --invalidate=0 --thread --group_reporting --iomem_align=2M"
    places = (f"--filename={path}", f"--size={share}", f"--offset_increment={share}")
    report = output_of(
        "fio", "--output-format=json", *fixed.split(), *places, *job.split(), env=os.environ | _HUGE_PAGES
    )
    return json.loads(report)["jobs"][0]["read"]["bw_bytes"] / 1e9


def best_job(path) -> str:
    def trial(job):
        try:
            return read_gb_per_s(path, job, _TRIAL_BYTES)
        except RuntimeError:  # an engine that this kernel or container does not allow
            return 0

    rates = interleaved(3, **{job: lambda job=job: trial(job) for job in JOBS})
    return max(JOBS, key=lambda job: statistics.median(rates[job]))
