"""`pq report`."""

import time

import click

from pilot.cli.arguments import JOB, Parsed
from pilot.cli.base import command, json_option
from pilot.cli.connection import connect
from pilot.cli.render.report.text import print_older_report, print_report
from pilot.cli.render.terminal import note, print_json, with_iso_times
from pilot.model.errors import Refused
from pilot.model.moments import start_of_past
from pilot.model.units import iso_time
from pilot.protocol.report import GROUPINGS, QUEUE, Question
from pilot.protocol.rpc import Api, resolved
from pilot.protocol.views import Report

_FROM_OLDER_SERVERS = ("does not know the request 'full_report'", "has no call 'full_report'")


def _read_since(text: str) -> Question:
    """A duration counts on the server's clock, which has dated the tasks."""
    now = time.time()
    ago, is_time = start_of_past(text, now)
    return Question(since=now - ago) if is_time else Question(ago=ago)


@command(
    "pq report",
    "pq report --since 12h --by job",
    "pq report @scan --by campaign --json",
    "pq report --since 'yesterday 6pm' --html report.html",
)
@click.argument("selectors", metavar="[JOB]...", type=JOB, nargs=-1)
@click.option(
    "--since",
    metavar="WHEN",
    type=Parsed("when", _read_since),
    help="Only from then on: a duration back from now, such as 12h, or a time, such as 18:00.",
)
@click.option(
    "--by",
    type=click.Choice(GROUPINGS),
    default=QUEUE,
    help="What has a row. Default: queue.",
)
@click.option(
    "--html",
    "page",
    metavar="FILE",
    type=click.Path(readable=False),
    help="Write one self-contained page: what finished, failed and cost, and a timeline.",
)
@json_option
def report(
    selectors: tuple[str, ...], since: Question | None, by: str, page: str | None, as_json: bool
) -> None:
    """Show the hours that were paid, used and busy, and what to ask for next time.

    JOB narrows it to some jobs: an id, a range such as 3-7, last, @CAMPAIGN or name:PATTERN.
    """
    if page == "":
        raise Refused("--html needs the name of a file, such as report.html.")
    api = connect().api
    question = (since or Question())._replace(
        by=by,
        selectors=resolved(api, selectors) if selectors else None,
        with_allocations=as_json,
        with_page=page is not None,
    )
    try:
        answer = api.full_report(question)
    except Refused as error:
        if not any(words in str(error) for words in _FROM_OLDER_SERVERS):
            raise
        _report_of_older_server(api, question)
        return
    if page is not None:
        from pilot.cli.render.report.page import report_page

        content = report_page(answer, selectors)
        with open(page, "w", encoding="utf-8") as file:
            file.write(content)
        note(f"Wrote {page}.")
    if as_json:
        start = answer["since"]
        shown = _as_json(answer) | {"since": None if start is None else iso_time(max(start, 0))}
        del shown["page"]
        print_json(shown)
    elif page is None:
        print_report(answer, is_narrowed=bool(selectors))


def _report_of_older_server(api: Api, question: Question) -> None:
    if question._replace(with_allocations=False) != Question():
        raise Refused(
            "The server is older than this pq, and cannot report with --since, --by, --html or "
            "JOB. Run `pq server restart`, which disturbs no task."
        )
    if question.with_allocations:
        print_json(_as_json(api.report()))
    else:
        print_older_report(api.report())
    note("The server is older than this pq. After `pq server restart` it reports more.")


def _as_json(view: Report) -> dict[str, object]:
    shown = with_iso_times(view)
    for queue in shown["queues"]:
        for allocation in queue["allocations"]:
            allocation["timeline"] = [
                {"from": iso_time(start), "to": iso_time(end), "in_use": share}
                for start, end, share in allocation["timeline"]
            ]
    return dict(shown)
