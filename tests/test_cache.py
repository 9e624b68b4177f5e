import os

import pytest

from etwgpu import cache


def test_a_write_that_fails_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    cache.save(tmp_path / "entry", b"old")
    with pytest.raises(KeyboardInterrupt), cache.replacing(tmp_path / "entry") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError):
        cache.save(tmp_path / "folder", b"new")
    assert sorted(os.listdir(tmp_path)) == ["entry", "folder"] and cache.load(tmp_path / "entry") == b"old"


def test_the_entry_used_longest_ago_is_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 3)
    for age, name in enumerate("abc"):
        cache.save(tmp_path / name, b"")
        os.utime(tmp_path / name, (age, age))
    cache.load(tmp_path / "a")
    cache.save(tmp_path / "d", b"")
    assert sorted(os.listdir(tmp_path)) == ["a", "c", "d"]
