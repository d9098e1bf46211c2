"""Keys that 0.1.0 stored, which read files of entries differently."""

from types import SimpleNamespace

import pytest

from pilot.client.submission import Submission
from pilot.model.errors import Refused
from pilot.protocol import rpc
from pilot.protocol.folder import Folder


@pytest.fixture
def submit(site, tmp_path):
    """Submits a file's bytes or a list under one key. 0.1.0 sent no umask and no limits."""
    world, _ = site()
    caller = SimpleNamespace(folder=Folder(tmp_path), starting_api=rpc.api(world.server.call))

    def send(keyword, source, is_old=False):
        if isinstance(source, bytes):
            (tmp_path / "entries").write_bytes(source)
            source = tmp_path / "entries"
        submission = Submission(caller)
        submission.add(["true"], {"key": "scan", keyword: source})
        if is_old:
            submission.templates[0] = submission.templates[0]._replace(umask=None, limits=())
        return submission.send()["jobs"]

    return send


@pytest.mark.parametrize(
    ("keyword", "data", "as_read_then"),
    [
        ("from_json", b'[{"lr": 1e-5}, {"lr": 0.10}]', [{"lr": 1e-5}, {"lr": 0.1}]),
        ("from_json", b'["\xc3\xa9", "\xe9", 1E2]', ["Ã©", "é", 100.0]),
        ("each_line", b"caf\xc3\xa9\ncaf\xe9\n", ["cafÃ©", "café"]),
    ],
)
def test_the_same_file_finds_its_old_job(submit, keyword, data, as_read_then):
    assert submit(keyword, as_read_then, is_old=True) == submit(keyword, data) == (1,)


@pytest.mark.parametrize(
    ("keyword", "first", "second", "is_old"),
    [
        ("from_json", b"[3.1]", b"[3.20]", True),
        ("each_line", b"3.1", b"3.10", True),
        ("from_json", b"[3.1]", b"[3.10]", False),
        ("from_json", b"[3.1]", b'["\\ud800", 3.10]', True),
    ],
)
def test_other_entries_are_refused(submit, keyword, first, second, is_old):
    submit(keyword, first, is_old)
    with pytest.raises(Refused, match="belongs to job 1"):
        submit(keyword, second)
