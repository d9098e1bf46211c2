"""The server's answer to `why`, as text."""

import textwrap

from pilot.protocol.views import Explanation


def laid_out(explanation: Explanation) -> str:
    width = max((len(verdict["name"]) for verdict in explanation["queues"]), default=0)
    verdicts = [
        f"{verdict['name']:{width}}  " + verdict["reason"].replace("\n", "\n" + " " * (width + 2))
        for verdict in explanation["queues"]
    ]
    blocks = [
        explanation["summary"],
        textwrap.indent("\n".join(verdicts), "  "),
        "\n".join(detail.rstrip("\n") for detail in explanation["details"]),
        "\n".join(explanation["hints"]),
    ]
    return "\n\n".join(filter(None, blocks))
