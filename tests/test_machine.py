"""The limits that cgroups set, read from made-up /proc and /sys trees, and the threads that a search may start."""

import os

import numpy as np
import pytest

from kdstore import machine, threads

MIB = 1 << 20
UNLIMITED = 9223372036854771712
VERSION_2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
VERSION_1 = (
    "36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755\n"
    "37 36 0:33 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "38 36 0:34 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "39 36 0:35 {top} /sys/fs/cgroup/memory rw master:9 - cgroup cgroup rw,memory\n"
    "40 36 0:36 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
# The process's cgroups, the mounts, the files under /sys/fs/cgroup, and the MiB and cores that they allow.
SYSTEMS = {
    "container": ("0::/\n", VERSION_2, {"memory.max": 300 * MIB, "cpu.max": "150000 100000"}, 300, 2),
    "systemd service": (
        "0::/system.slice/a:b.service\n",
        VERSION_2,
        {
            "system.slice/memory.max": "max",
            "system.slice/cpu.max": "max 100000",
            "system.slice/a:b.service/memory.max": 200 * MIB,
            "system.slice/a:b.service/cpu.max": "20000 100000",
            "system.slice/other.service/memory.max": MIB,
        },
        200,
        1,
    ),
    "slurm job": (
        "0::/job_7/step_0/task_0\n",
        VERSION_2,
        {
            "job_7/memory.max": 100 * MIB,
            "job_7/cpu.max": "300000 100000",
            "job_7/step_0/memory.max": 400 * MIB,
            "job_7/step_0/task_0/cpu.max": "800000 100000",
        },
        100,
        3,
    ),
    "version 1": (
        "5:memory:/job/step\n4:cpuset:/other\n3:cpu,cpuacct:/job/step\n1:name=systemd:/other\n0::/other\n",
        VERSION_1.format(top="/"),
        {
            "memory/job/memory.limit_in_bytes": 150 * MIB,
            "memory/job/step/memory.limit_in_bytes": UNLIMITED,
            "memory/other/memory.limit_in_bytes": MIB,
            "cpu,cpuacct/job/cpu.cfs_quota_us": 200_000,
            "cpu,cpuacct/job/cpu.cfs_period_us": 50_000,
            "cpu,cpuacct/job/step/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/job/step/cpu.cfs_period_us": 100_000,
            "cpu,cpuacct/other/cpu.cfs_quota_us": 1000,
            "cpu,cpuacct/other/cpu.cfs_period_us": 100_000,
        },
        150,
        4,
    ),
    "version 1 container": (
        "5:memory:/pod/a\\x2db\n3:cpu,cpuacct:/pod/a\\x2db\n",
        VERSION_1.format(top="/pod/a\\134x2db"),
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/memory.stat": f"cache 4096\nhierarchical_memory_limit {250 * MIB}",
            "cpu,cpuacct/cpu.cfs_quota_us": 500_000,
            "cpu,cpuacct/cpu.cfs_period_us": 100_000,
        },
        250,
        5,
    ),
    "quota above the cores": ("0::/\n", VERSION_2, {"memory.max": "max", "cpu.max": "9900000 100000"}, None, 16),
    "moved out of its namespace": ("0::/../other\n", VERSION_2, {"memory.max": MIB, "cpu.max": "1 1"}, None, 16),
    "no cgroups": ("", "", {}, None, 16),
}


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)

    def write(groups, mounts, files):
        files = {f"sys/fs/cgroup/{name}": f"{value}\n" for name, value in files.items()}
        for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_tightest_limit_on_the_way_up_applies(pretend, system):
    *files, mebibytes, cores = SYSTEMS[system]
    without_cgroups = machine.memory_bytes()
    pretend(*files)
    assert machine.memory_bytes() == (mebibytes * MIB if mebibytes else without_cgroups)
    assert machine.cores() == cores


def test_a_quota_is_read_only_now_and_then(pretend, monkeypatch):
    seen = []
    for now, quota in (1000, 2), (1001, 3), (1060, 4):
        monkeypatch.setattr(machine.time, "monotonic", lambda now=now: now)
        pretend("0::/\n", VERSION_2, {"cpu.max": f"{quota}000 1000"})
        seen.append(machine.cores())
    assert seen == [2, 2, 4]


def test_one_worker_starts_no_thread(new_store, monkeypatch):
    db, points, started = new_store(page_entries=None), np.random.default_rng(0).random((200_000, 2)), []
    ids, queries = db.insert(points, labels="a"), points[:10_000]
    monkeypatch.setattr(machine, "cores", lambda: 4)
    monkeypatch.setattr(threads.Job, "start", lambda job: started.append(job))
    for search in (
        lambda **options: db.nearest(queries, **options),
        lambda **options: db.nearest(queries[0], **options),
        lambda **options: db.classify(queries, 1, **options),
        lambda **options: db.within(queries, 0, **options),
        lambda **options: db.find(queries, **options),
    ):
        search(among=ids, workers=1)
        assert not started
        search(among=ids)
        assert started
        started.clear()
