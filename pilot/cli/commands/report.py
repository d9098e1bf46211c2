"""`pq report`."""

import click

from pilot.cli.base import command, json_option
from pilot.cli.connection import connect
from pilot.cli.render.hours import HEADERS, hours_rows
from pilot.cli.render.table import print_table
from pilot.cli.render.terminal import note, print_json, say, with_iso_times
from pilot.model.units import iso_time
from pilot.protocol.views import Report


@command("pq report", "pq report --html report.html")
@click.option(
    "--html",
    "page",
    metavar="FILE",
    type=click.Path(readable=False),
    help="Write one self-contained page, with a timeline of allocations.",
)
@json_option
def report(page: str | None, as_json: bool) -> None:
    """Show paid, used and idle hours, queue by queue."""
    view = connect().api.report()
    if page is not None:
        from pilot.cli.render.report_page import report_page

        with open(page, "w", encoding="utf-8") as file:
            file.write(report_page(view))
        note(f"Wrote {page}.")
    if as_json:
        print_json(_as_json(view))
    elif page is None:
        _print_hours(view)


def _print_hours(view: Report) -> None:
    if view["queues"]:
        print_table(HEADERS, hours_rows(view["queues"]))
    if not any(queue["allocations"] for queue in view["queues"]):
        say(
            "There are no hours to report, since pq has bought no allocation that started. "
            "Workers that you start by hand are not counted."
        )


def _as_json(view: Report) -> object:
    shown = with_iso_times(view)
    for queue in shown["queues"]:
        for allocation in queue["allocations"]:
            allocation["timeline"] = [
                {"from": iso_time(start), "to": iso_time(end), "in_use": share}
                for start, end, share in allocation["timeline"]
            ]
    return shown
