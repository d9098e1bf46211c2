"""`show_output` with a worker that lacks the job's folder."""

import sys

from tests.cluster.conftest import lab, pq

__all__ = ["lab", "pq"]

PROGRAM = """
import pilot
for options in {}, {"stdout": "{task}.log"}, {"stdout": "all.log"}:
    with pilot.Client().executor(show_output=True, **options) as pool:
        for number in range(20):
            pool.submit(print, number).result()
            print("then")
"""


def test_relayed_output_is_shown_before_the_result(pq, lab, tmp_path):
    pq.start()
    lab("on", "cn1", "tee", "/run/access", input=pq("server", "access").stdout)
    lab("on", "cn1", "mount", "-t", "tmpfs", "hidden", tmp_path)
    pq.worker("--cpus", 2, "--access", "/run/access", host="cn1", cwd="/")
    shown = pq.run_program(sys.executable, "-c", PROGRAM).stdout
    assert shown == "".join(f"{number}\nthen\n" for number in range(20)) * 3
