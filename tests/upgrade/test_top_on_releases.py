"""Today's `pq top` on the server of each earlier release."""

from tests.cli.emulator import END, ENTER, Top
from tests.cli.helpers import until_counts


def test_it_shows_less_and_nothing_wrong(pq, installed):
    pq.start()
    pq.worker("--cpus", 2)
    code = 'echo "I am $PQ_TASK_ID"; [ $PQ_TASK_ID != 1 ] || exit 1; exec sleep 600'
    job = pq.submit("--array", "1-9000:2", "sh", "-c", code)
    until_counts(pq, job, running=2, failed=1)
    installed.upgrade()
    top = Top(pq)
    top.expect(r"In use +CPUs \? +Memory \?(?s:.*)running .* \? +\? ")
    top.press("2", r"All jobs(?s:.*)^> +1 ")
    top.press(ENTER, r"^>1\.1 +failed")
    top.press("ry", "Could not retry task 1.1")
    top.press(END, r"^>1\.8999 ")
    top.press("3", r"^>1\.3 .*\n 1\.5 ")
    top.press(ENTER, "has been running(?s:.*)^I am 3")
    top.press("cy", r"Canceled task 1\.3")
    top.press("4", r"\?/2/2")
    top.press(ENTER, "'find_tasks'")
    top.finish("q")
