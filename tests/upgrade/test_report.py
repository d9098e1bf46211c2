def test_the_report_before_and_after_the_restart(pq, installed):
    pq.start("queues: {here: {backend: local, cpus: 2}}")
    pq("run", "--cpus", 2, "sleep", 0.2)
    installed.upgrade()
    older = pq("report")
    assert "node-hours" in older.stdout and "pq server restart" in older.stderr
    assert pq.json("report")["queues"][0]["node_hours"]["used"] > 0
    assert "pq server restart" in pq("report", "--since", "1h", code=2).stderr
    pq("server", "restart")
    (row,) = pq.json("report", "--by", "job")["rows"]
    assert row["core_hours"]["used"] > 0
