"""Packed and plain files, as several attempts on several workers write them."""

import os
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilot.model.errors import Refused
from pilot.output import packed
from pilot.output.packed import Packer, Unpacker
from pilot.output.plain import mode_for, open_plain


def appender(path):
    def append(data):
        with open(path, "ab") as file:
            file.write(data)

    return append


def packer(folder, worker, store="s"):
    stem = packed.stem(str(folder), store, worker)
    appender(stem + packed.INDEX)(packed.HEADER)
    return Packer(appender(stem + packed.INDEX), appender(stem + packed.DATA))


def read(reader):
    return b"".join(reader.read())


# Small numbers make a task's key turn up inside the other fields of records.
CHUNKS = st.tuples(st.sampled_from([0, 1, 2, 256, 1 << 32]), st.integers(0, 1), st.binary())


@given(st.lists(CHUNKS))
def test_each_stream_of_each_task_comes_back_byte_for_byte(tmp_path_factory, chunks):
    folder = tmp_path_factory.mktemp("packed")
    workers = [packer(folder, "a"), packer(folder, "b")]
    packer(folder, "a", store="older").write(1, 1, 0, b"of another store's job with this id")
    for task, stream, data in chunks:
        workers[task % 2].write(task, 1, stream, data)
    in_order = sorted(chunks, key=lambda chunk: chunk[0])
    for wanted in (None, 0, 1, 256, 1 << 32):
        for stream in (0, 1):
            expected = (data for t, s, data in in_order if s == stream and wanted in (None, t))
            assert read(Unpacker(str(folder), "s", wanted, stream)) == b"".join(expected)


def test_a_superseded_attempt_never_lands_after_or_within_its_successor(tmp_path):
    old, new = packer(tmp_path, "z"), packer(tmp_path, "a")
    follower = Unpacker(str(tmp_path), "s", 7, 0)
    old.write(7, 1, 0, b"old ")
    new.write(7, 2, 0, b"new ")
    assert read(follower) == b"old new "
    old.write(7, 1, 0, b"late ")
    new.write(7, 2, 0, b"done")
    assert read(follower) == b"done"
    assert read(Unpacker(str(tmp_path), "s", 7, 0)) == b"old late new done"


def test_a_reader_waits_for_what_is_half_written(tmp_path):
    writer = packer(tmp_path, "a")
    writer.write(1, 1, 0, b"first ")
    writer.write(1, 1, 0, b"second")
    files = {path: path.read_bytes() for path in sorted(tmp_path.iterdir(), reverse=True)}
    for path in files:
        path.write_bytes(b"")
    follower, shown = Unpacker(str(tmp_path), "s", 1, 0), b""
    for path, content in files.items():  # the index first, as a network file system may show it
        for size in range(len(content) + 1):
            path.write_bytes(content[:size])
            shown += read(follower)
    assert shown == b"first second"


def test_reading_gigabytes_takes_little_memory(tmp_path):
    stem, chunk, count = packed.stem(str(tmp_path), "s", "a"), bytes(1 << 16), 1 << 15
    with open(stem + packed.INDEX, "wb") as index, open(stem + packed.DATA, "wb") as data:
        index.write(packed.HEADER)
        writer = Packer(index.write, lambda _: None)
        for _ in range(count):
            writer.write(1, 1, 0, chunk)
        data.truncate(count * len(chunk))  # sparse
    tracemalloc.start()
    size = sum(map(len, Unpacker(str(tmp_path), "s", 1, 0).read()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 2 << 30
    assert peak < size / 100


@pytest.mark.parametrize(
    ("header", "said"), [(b"something else", "damaged"), (b"pq packed output\x09", "version 9")]
)
def test_a_foreign_index_is_refused(tmp_path, header, said):
    (tmp_path / "s-a.index").write_bytes(header.ljust(32, b"\0"))
    with pytest.raises(Refused, match=said):
        read(Unpacker(str(tmp_path), "s", None, 0))


def test_a_plain_file_is_emptied_then_appended_to_and_fenced(tmp_path):
    path = tmp_path / "out"
    path.write_text("an older job's ")
    path.chmod(0o640)
    descriptors = []
    for attempt, overlap in ((1, False), (2, False), (3, True)):
        descriptors.append(open_plain(str(path), mode_for("out", False, attempt, overlap)))
        os.write(descriptors[-1], b"%d" % attempt)
    os.write(descriptors[1], b"late")
    for descriptor in descriptors:
        os.close(descriptor)
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("123", 0o640)
    assert list(tmp_path.iterdir()) == [path]
