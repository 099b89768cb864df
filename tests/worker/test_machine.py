"""A process's share of its machine."""

import pytest

from farhand_server.hardware import machine


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("line", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [1.5]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/cpu.max": "25000 50000", "a/b/cpu.max": "400000 100000"}, [4, 0.5]),
        ("3:cpu,cpuacct:/outside/view", version_1("cpu,cpuacct", "200000"), [2]),
        ("3:cpu:/a/b", version_1("cpu/a", "300000") | version_1("cpu/a/b", "-1"), [3]),
        ("2:cpuset:/", version_1("cpu", "100000"), []),
    ],
)
def test_cpu_quotas_are_found(tmp_path, line, files, quotas):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": line, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(machine.cgroup_quotas(tmp_path)) == quotas


@pytest.mark.parametrize(("quotas", "cores"), [([], 8), ([4, 0.5], 1), ([2.5], 3), ([64], 8)])
def test_the_tightest_quota_bounds_the_cores(monkeypatch, quotas, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(machine, "cgroup_quotas", lambda: quotas)
    assert machine.core_count() == cores
