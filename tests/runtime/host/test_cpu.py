"""Threads and compiler jobs, on made-up processors and containers."""

import struct
from dataclasses import replace

import pytest

from dspark.runtime.host import cpu, limits
from dspark.runtime.launch.prepare import prepare
from dspark.runtime.server.command import server_command
from dspark.runtime.settings.run import run_settings


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


def per_processor(name, values):
    return {f"system/cpu/cpu{number}/{name}": value for number, value in enumerate(values)}


HYBRID = {"cpu_core/cpus": "0-3"} | per_processor(
    "topology/thread_siblings_list", ["0-1", "0-1", "2-3", "2-3", 4, 5, 6]
)
SIBLINGS = per_processor("topology/thread_siblings_list", ["0,2", "1,3", "0,2", "1,3"])
BIG_LITTLE = per_processor("cpu_capacity", [400, 400, 400, 860, 1024])


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (HYBRID, range(7), (2, 5)),
        (HYBRID, [4, 5, 6], (3, 3)),
        (SIBLINGS, range(4), (2, 2)),
        (SIBLINGS, [0, 2], (1, 1)),
        (BIG_LITTLE, range(5), (2, 5)),
        ({}, range(3), (3, 3)),
    ],
)
def test_linux_counts_allowed_cores_and_the_fast_ones(tmp_path, files, allowed, expected):
    assert cpu.linux_cores(set(allowed), write(tmp_path, files)) == expected


def test_windows_counts_its_fastest_class():
    records = b"".join(struct.pack("<IIBB38x", 0, 48, 1, rank) for rank in (1, 1, 0, 0, 0))
    assert cpu.windows_cores(records) == (2, 5)


@pytest.mark.parametrize(
    ("own", "files", "threads", "jobs"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1, 1),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": 400, "cpu,cpuacct/a/cpu.cfs_period_us": 100}, 4, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8, 8),
        ("0::/", {"memory.max": 4_000_000_000, "memory.stat": "anon 500000000"}, 8, 2),
    ],
)
def test_a_containers_limits_bound_threads_and_compilers(tmp_path, monkeypatch, own, files, threads, jobs):
    monkeypatch.setattr(limits, "GROUPS", write(tmp_path, files | {"own": own}))
    monkeypatch.setattr(limits, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_proc_field", lambda *_: "64000000 kB")
    monkeypatch.setattr(limits, "allowed_processors", lambda: set(range(8)))
    monkeypatch.setattr(cpu, "linux_cores", lambda *_: cpu.Cores(8, 8))
    monkeypatch.setattr("sys.platform", "linux")
    assert (cpu.default_threads(), limits.compile_jobs()) == (threads, jobs)


@pytest.mark.parametrize(
    ("cores", "threads", "extra", "expected"),
    [
        ((2, 10), None, (), "--threads 10 --threads-min 2"),
        ((8, 8), None, (), "--threads 8"),
        ((2, 10), 6, (), "--threads 6"),
        ((2, 10), None, ("-t", "6"), "-t 6"),
    ],
)
def test_the_engine_gets_every_core_unless_a_number_is_given(
    engine, small, monkeypatch, cores, threads, extra, expected
):
    monkeypatch.setattr("dspark.runtime.launch.prepare.usable_cores", lambda: cpu.Cores(*cores))
    command = " ".join(server_command(prepare(replace(run_settings(str(small.target)), threads=threads, extra=extra))))
    assert expected in command and ("--threads-min" in command) == ("--threads-min" in expected)
