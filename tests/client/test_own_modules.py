"""Reloads and edits of the user's own modules."""

import importlib
import os
import sys
import types

import pytest

from pilot.client import own_modules
from pilot.client.own_modules import OwnModules


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "watched.py"
    path.write_text("N = 1")
    os.utime(path, (0, 0))
    yield path
    sys.modules.pop("watched", None)


def load():
    return importlib.import_module("watched")


def test_each_reload_is_told_once(source):
    model, modules = load(), OwnModules()
    assert not modules.was_reloaded()
    for _ in range(2):
        importlib.reload(model)
        assert [modules.was_reloaded(), modules.was_reloaded()] == [True, False]
    del sys.modules["watched"]
    assert not modules.was_reloaded()
    load()
    assert modules.edited() == []
    assert [modules.was_reloaded(), modules.was_reloaded()] == [True, False]


def test_imports_and_reloaded_libraries_are_no_reloads(source):
    modules = OwnModules()
    modules.was_reloaded()
    load()
    importlib.reload(importlib.import_module("colorsys"))
    assert not modules.was_reloaded()


def test_a_first_import_after_an_edit_is_a_reload_since_a_call_may_have_the_old_code(source):
    modules = OwnModules()
    modules.was_reloaded()
    os.utime(source, (2**32, 2**32))
    load()
    assert modules.was_reloaded()


def test_modules_are_looked_through_only_after_an_import(monkeypatch):
    modules = OwnModules()
    modules.was_reloaded()
    monkeypatch.delattr(own_modules, "own_file")
    assert not modules.was_reloaded()


def test_an_edit_is_named_once_until_it_is_loaded(source):
    model, modules = load(), OwnModules()
    assert modules.edited() == []
    for text in ("N = 22", "N = 333"):
        source.write_text(text)
        assert [modules.edited(), modules.edited()] == [[str(source)], []]
        assert not modules.was_reloaded()
        importlib.reload(model)
        assert modules.edited() == []
        assert modules.was_reloaded()


def test_with_autoreload_an_edit_is_a_reload_in_the_next_cell(source, monkeypatch):
    shell = types.SimpleNamespace(execution_count=1)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.extensions.autoreload", types.SimpleNamespace())
    load()
    modules = OwnModules()
    source.write_text("N = 22")
    assert not modules.was_reloaded()
    shell.execution_count += 1
    assert [modules.was_reloaded(), modules.was_reloaded()] == [True, False]
    assert modules.edited() == []
