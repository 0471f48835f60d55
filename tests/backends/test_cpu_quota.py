import os
from types import SimpleNamespace

import pytest

from caffe_facade.backends.cpu import cgroups
from caffe_facade.backends.cpu.threads import thread_count
from caffe_facade.distributed.solvers import _divide_cores


def v2(group="/", **limits):
    """A keyword is a folder, or `top`."""
    files = {f"sys/fs/cgroup/{name.replace('top', '')}/cpu.max": v for name, v in limits.items()}
    return {"proc/self/cgroup": f"0::{group}", **files}


def v1(quota, folder="sys/fs/cgroup/cpu", mount=""):
    return {
        "proc/self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/docker/a\n0::/",
        "proc/self/mountinfo": mount,
        f"{folder}/cpu.cfs_quota_us": quota,
        f"{folder}/cpu.cfs_period_us": "50000",
    }


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Gives a machine of 16 cores these files of Linux."""

    def with_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    others = {name: value for name, value in os.environ.items() if not name.endswith("_THREADS")}
    monkeypatch.setattr(os, "environ", others)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    cgroups.cpu_quota.cache_clear()
    yield with_files
    cgroups.cpu_quota.cache_clear()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        (v2(top="max 100000"), 16),
        (v2(top="300000 100000"), 3),
        (v2(top="150000 100000"), 2),
        (v2(top="1000 100000"), 1),
        (v2(top="6400000 100000"), 16),
        (v2(top="what 0"), 16),
        (v2("/job/step", job="400000 100000", **{"job/step": "800000 100000"}), 4),
        (v2("/job", job="500000 100000", other="100000 100000"), 5),
        (v1("-1"), 16),
        (v1("100000"), 2),
        (v1("150000", "sys/fs/cgroup/cpu/docker/a"), 3),
        (v1("200000", "cg", "30 25 0:26 /docker/a /cg ro master:9 - cgroup x rw,cpu,cpuacct"), 4),
    ],
)
def test_threads_are_as_many_as_the_tightest_quota_keeps_busy(host, files, expected):
    host(files)
    assert thread_count() == expected


@pytest.mark.parametrize("variable", ["CAFFE_FACADE_THREADS", "OMP_NUM_THREADS"])
def test_the_users_choice_overrides_a_quota(host, monkeypatch, variable):
    host(v2(top="200000 100000"))
    monkeypatch.setenv(variable, "7")
    assert thread_count() == 7


@pytest.mark.parametrize(("files", "expected"), [({}, 8), (v2(top="600000 100000"), 3)])
def test_two_ranks_divide_the_cores_or_the_quota_that_they_share(host, files, expected):
    host(files)
    _divide_cores(SimpleNamespace(machine="a", allgather_obj=lambda own: [own, own]), True)
    assert thread_count() == expected
