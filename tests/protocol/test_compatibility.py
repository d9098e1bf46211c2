"""Records keep the order that releases know them by, and may grow at their ends."""

import ast
import inspect
import json
import shutil
import zipfile
from pathlib import Path

import pytest

from pilot import Refused
from pilot.model import job, matching
from pilot.output import relay
from pilot.protocol import access, legacy, views, wire
from pilot.protocol import messages as m
from pilot.protocol.rpc import Api, api
from pilot.protocol.schema import trusted
from pilot.server.store import format as store_format
from pilot.server.store import records
from tests.reliability import sample
from tests.simulation.user import User, world_with

LATER = ("a later field", {"nested": [1]})
# Each module that has records on the wire or in the store, with its path in the releases.
MODULES = {
    job: "model/job",
    matching: "model/matching",
    m: "protocol/messages",
    views: "protocol/calls",
    access: "protocol/access",
    relay: "output/relay",
    records: "server/store/records",
}


def classes_in(wheel, path):
    tree = ast.parse(zipfile.ZipFile(wheel).read(f"pilot/{path}.py"))
    return [node for node in tree.body if isinstance(node, ast.ClassDef)]


def test_no_released_field_has_moved_and_every_new_one_has_a_default(release):
    counts = {}
    for module, path in MODULES.items():
        for old in classes_in(release[1], path):
            if [ast.unparse(base) for base in old.bases] == ["NamedTuple"] and old.name != "Frame":
                kind = getattr(module, "FileOperation" if module is relay else old.name)
                names = tuple(f.target.id for f in old.body if isinstance(f, ast.AnnAssign))
                assert kind._fields[: len(names)] == names
                if module is not records:  # where a migration may fill a field in
                    assert set(kind._fields[len(names) :]) <= kind._field_defaults.keys()
                    counts[kind.__name__] = len(names)
    assert release[0] != legacy.VERSION or counts == legacy.FIELD_COUNTS


def test_every_released_rpc_takes_the_same_arguments(release):
    (handlers,) = (each for each in classes_in(release[1], "server/calls") if each.name == "Call")
    released = [f for f in handlers.body if isinstance(f, ast.FunctionDef) and f.decorator_list]
    assert len(released) == 31
    for method in released:
        if method.name != "unwatch_calls":  # no client ever sent it
            arguments = inspect.signature(getattr(Api, method.name))
            arguments.bind(*method.args.args)


def test_message_codes_are_as_released():
    names = "Hello Ended Leaving Goodbye Welcome Define Run Kill Revoke Acknowledge Stop Resync"
    for code, name in enumerate(names.split()):
        kind = getattr(m, name)
        ((found, _),) = m.Frame(0, 0, [kind._make([None] * len(kind._fields))]).fields()[2]
        assert found == code


def grown(value):
    """With two more fields on every record, however deep."""
    if not isinstance(value, tuple | list):
        return value
    return [*map(grown, value), *(LATER if hasattr(value, "_fields") else ())]


def test_work_goes_on_when_every_frame_has_unknown_fields_and_messages(monkeypatch):
    def encode(kind, *fields):
        fields = grown(fields)
        if kind == wire.LINK:
            fields[2].append((999, LATER))
        return wire.pack((wire.PROTOCOL_VERSION, kind, *fields, *LATER))

    monkeypatch.setattr(wire, "encode", encode)
    world = world_with()
    user = User(world)
    for _ in range(2):
        world.add_node(cpus=2)
    jobs = user.submit(nodes=2), user.submit(tasks=9, code=lambda run: run.task % 2)
    world.run_for(30)
    progress = api(world.server.call).watch([str(each) for each in jobs])
    assert [(row.finished, row.failed) for row in progress] == [(1, 0), (5, 4)]


def with_later_keys(value):
    if not isinstance(value, dict) or not {"order", "queue", "backend", "name", "samples"} & {
        *value
    }:
        return value
    return {key: with_later_keys(each) for key, each in value.items()} | {"later": 1}


def test_a_store_whose_rows_have_unknown_fields_opens_whole(tmp_path):
    stem = Path(sample.__file__).parent / f"samples/version-{store_format.FORMAT_VERSION}"
    expected = json.loads(stem.with_suffix(".json").read_text())
    database = store_format.connect(str(shutil.copy(stem.with_suffix(".db"), tmp_path)))
    kinds = {"templates": job.Template, "jobs": records.JobRecord, "tasks": records.TaskRecord}
    kinds |= {"progress": records.ProgressRecord, "outcomes": records.Outcome}
    kinds |= {"workers": records.WorkerRecord, "allocations": None, "accounts": None}
    for table, kind in kinds.items():

        def grow(body, kind=kind):
            value = wire.unpack(body)
            return wire.pack(grown(trusted(kind, value)) if kind else with_later_keys(value))

        database.create_function("grow", 1, grow)
        assert database.execute(f"UPDATE {table} SET body = grow(body)").rowcount
    world = sample.world_from(database, expected["time"])
    found = json.loads(json.dumps(sample.views(world.server.call)))
    assert sample.holds(found, expected["views"])


def test_an_argument_that_the_server_does_not_know_is_refused():
    with pytest.raises(Refused, match="pq server restart"):
        world_with().server.call("retry", "1", (), "a later option")
