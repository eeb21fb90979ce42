"""Memory limits, as containers show them. Each case leaves 1,234 bytes."""

import pytest

from restore.engine import headroom

V1_USE = {"memory.usage_in_bytes": "4000", "memory.stat": "total_inactive_file 234\n"}
V2_USE = {"memory.current": "4000", "memory.stat": "inactive_file 200\nactive_file 34\n"}
NO_V1_LIMIT = str((1 << 63) - 4096)
CASES = {
    "memory.high": ("0::/", "", "sys/fs/cgroup", V2_USE | {"memory.max": "9000", "memory.high": "5000"}),
    "an unseen parent": (
        "4:memory:/docker/abc",
        "",
        "sys/fs/cgroup/memory",
        V1_USE
        | {"memory.limit_in_bytes": NO_V1_LIMIT}
        | {"memory.stat": "hierarchical_memory_limit 5000\ntotal_inactive_file 234\n"},
    ),
    "a group below the mount's top": (
        "4:memory:/docker/abc/worker",
        "9 8 0:3 /docker/abc /sys/fs/cgroup/memory ro master:1 - cgroup cgroup rw,memory",
        "sys/fs/cgroup/memory/worker",
        V1_USE | {"memory.limit_in_bytes": "5000"},
    ),
    "a shared mount elsewhere": (
        "4:cpu,memory:/job",
        "9 8 0:3 / /my\\040groups rw - cgroup none rw,cpu,memory",
        "my groups/job",
        V1_USE | {"memory.limit_in_bytes": "5000"},
    ),
    "version 2 beside version 1": (
        "3:cpu:/\n0::/job",
        "9 8 0:3 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw",
        "sys/fs/cgroup/unified/job",
        V2_USE | {"memory.max": "5000", "memory.high": "max"},
    ),
}


@pytest.mark.parametrize(("membership", "mounts", "directory", "files"), CASES.values(), ids=CASES)
def test_a_limit_is_seen(membership, mounts, directory, files, tmp_path):
    files = {f"{directory}/{name}": text for name, text in files.items()}
    files |= {
        "proc/self/cgroup": membership,
        "proc/self/mountinfo": mounts,
        "proc/meminfo": "MemAvailable: 9 kB",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert headroom.available_bytes(str(tmp_path)) == 1234
    (tmp_path / "proc/meminfo").write_text("MemAvailable: 1 kB")
    assert headroom.available_bytes(str(tmp_path)) == 1024
