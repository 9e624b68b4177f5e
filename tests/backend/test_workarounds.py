import importlib

import pytest

from etwgpu.backend import workarounds


def targets():
    return [getattr(importlib.import_module(patch.module), patch.name) for patch in workarounds._PATCHES]


def test_a_patch_holds_only_in_its_releases_and_is_undone_after_an_error():
    before = targets()
    with pytest.raises(KeyError), workarounds.patched():
        changed = [new is not old for new, old in zip(targets(), before)]
        raise KeyError
    assert changed == [patch.needed for patch in workarounds._PATCHES] and any(changed)
    assert targets() == before
