def test_the_report_before_and_after_the_restart(pq, installed):
    pq.start("queues: {here: {backend: local, cpus: 2}}")
    pq("run", "--cpus", 2, "--retries", 1, "sh", "-c", "sleep 0.2; exit 1", code=1)
    installed.upgrade()
    older = pq("report")
    assert "node-hours" in older.stdout and "pq server restart" in older.stderr
    assert pq.json("report")["queues"][0]["node_hours"]["used"] > 0
    assert "pq server restart" in pq("report", "--since", "1h", code=2).stderr
    pq("server", "restart")
    found = pq.json("report", "--by", "job")
    assert found["rows"][0]["core_hours"]["used"] > 0
    assert "only the last attempt of 1 task" in found["notes"][0]
