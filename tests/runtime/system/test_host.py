from kilnlm.runtime.system import host


def test_a_container_s_cpu_quota_limits_the_cores(system_files, monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(16)), raising=False)
    for limit, cores in (("max 100000\n", 16), ("400000 100000\n", 4), ("50000 100000\n", 1)):
        system_files["/sys/fs/cgroup/cpu.max"] = limit
        assert host.cores() == cores
