from kilnlm.runtime.system import host


def test_a_container_s_cpu_quota_limits_the_cores(system_files, monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(16)), raising=False)
    for limit, cores in (("max 100000\n", 16), ("400000 100000\n", 4), ("50000 100000\n", 1)):
        system_files["/sys/fs/cgroup/cpu.max"] = limit
        assert host.cores() == cores


def test_the_quota_of_cgroup_v1_and_of_a_parent_group_count_too(system_files):
    system_files["/proc/self/cgroup"] = "4:memory:/other\n1:cpu,cpuacct:/docker/a:b\n0::/jobs/7/step\n"
    system_files["/sys/fs/cgroup/other/cpu.max"] = "100000 100000\n"
    system_files["/sys/fs/cgroup/jobs/7/step/cpu.max"] = "max 100000\n"
    system_files["/sys/fs/cgroup/cpu/cpu.cfs_quota_us"] = "-1\n"
    system_files["/sys/fs/cgroup/cpu/cpu.cfs_period_us"] = "100000\n"
    assert host.within_cpu_quota(64) == 64
    system_files["/sys/fs/cgroup/jobs/cpu.max"] = "850000 100000\n"
    assert host.within_cpu_quota(64) == 8
    system_files["/sys/fs/cgroup/cpu/docker/a:b/cpu.cfs_quota_us"] = "150000\n"
    system_files["/sys/fs/cgroup/cpu/docker/a:b/cpu.cfs_period_us"] = "50000\n"
    assert (host.within_cpu_quota(64), host.within_cpu_quota(2)) == (3, 2)
