import json
import re
import shlex
import time
from html.parser import HTMLParser

from pytest import approx

from tests.support import until
from tests.usage.stand_in import WORKING, holding, stand_in_driver

HOSTILE = '"><script>x & [b]'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_a_queues_hours_and_the_page(pq):
    queue = {"backend": "local", "cpus": 2, "gpus": 1, "idle_timeout": "0s"}
    pq.start(json.dumps({"queues": {HOSTILE: queue}}))
    assert "There are no hours to report" in pq("report").stdout
    pq("report", "--html", "empty.html")
    code = "sleep 0.3; echo 'ValueError: <img src=x> \\377' >&2; exit 3"
    pq("run", "--gpus", 1, "--name", HOSTILE, "sh", "-c", code, code=3, errors="replace")
    until(lambda: all(allocation["ended"] for allocation in pq.allocations()))
    found = pq.json("report")
    (queue,), (row,) = found["queues"], found["rows"]
    assert queue["gpu_hours"]["paid"] >= queue["gpu_hours"]["used"] > 0
    assert max(step["in_use"] for step in queue["allocations"][0]["timeline"]) > 0
    assert row["core_hours"]["used"] > row["core_hours"]["busy"] > 0
    assert row["gpu_hours"]["busy"] is None
    table = pq("report").stdout
    assert "GPU-hours" in table and "? is unknown" in table

    pq("report", "--html", "report.html")
    page = Page(pq.cwd / "report.html")
    for words in (f"{queue['name']}.1", f"{HOSTILE} (job 1)", "ValueError: <img src=x>"):
        assert words in page.text
    assert "svg" in page.tags and not {"script", "img"} & {*page.tags}
    assert not page.attributes & {"src", "href"}
    assert "no/such" in pq("report", "--html", "no/such.html", code=2).stderr

    pq("forget", "all")
    for command in ("stop", "salvage", "start"):
        pq("server", command)
    (forgotten, *_) = pq.json("report", "--by", "job")["rows"]
    assert forgotten["core_hours"]["used"] == approx(row["core_hours"]["used"])


def test_hand_started_workers_and_some_jobs(shared):
    job = shared.submit("--campaign", "reported", "--cpus", 2, "--array", "1-2", "sleep", 0.2)
    shared("wait", job)
    assert "(by hand)  core-hours" in shared("report", "--since", "1h").stdout
    assert shared("report", "@reported", "--by", "job").stdout.split("\n")[1].split()[0] == str(job)
    found = shared.json("report", "@reported", "--by", "campaign", "--since", "yesterday")
    (row,) = found["rows"]
    assert (row["name"], row["tasks"]["finished"]) == ("reported", 2)
    assert row["core_hours"]["used"] > 0
    assert found["since"] < found["time"]


def test_advice_on_gpus_and_a_script_that_takes_it(pq, tmp_path):
    pq.start()
    pq.env |= stand_in_driver(tmp_path / "driver")
    pq.worker("--cpus", 16, "--mem", "8G", "--gpus", 2)
    wait = "until [ -e go ]; do sleep 0.1; done"
    derived = "--gpus=1 --cpus-per-gpu=4 --mem-per-gpu=300M"
    (pq.cwd / "idle").write_text(f"#!/bin/sh\n#SBATCH {derived}\n{wait}\n")
    idle = pq.submit("./idle")
    works = pq.submit("--gpus", 1, "sh", "-c", f"{holding(WORKING, 57)}; {wait}")
    until(lambda: pq.task(idle)["gpu_time"] == 0 and pq.task(works)["gpu_time"])
    time.sleep(2.5)  # the first sample came after a second, and advice needs three
    (pq.cwd / "go").touch()
    pq("wait", idle, works)
    assert "held a GPU and never used it" in pq("report").stdout
    (advice,) = pq.json("report")["advice"]
    assert advice["jobs"] == f"job {idle}"
    again = pq.submit(*shlex.split(advice["options"]), "./idle")
    assert re.search(r"Request +--cpus 4 --mem 300M\n", pq("show", again).stdout)


def test_what_cannot_be_reported_is_refused(shared):
    for when, words in (("tomorrow", "yet to come"), ("+1h", "past"), ("soon", "12h")):
        assert words in shared("report", "--since", when, code=2).stderr
    assert "name of a file" in shared("report", "--html", "", code=2).stderr
    assert "No job matches" in shared("report", "@none-such", code=2).stderr
