import pkgutil

import pytest

from etwgpu.backend import workarounds


def targets():
    return [getattr(pkgutil.resolve_name(patch.owner), patch.name) for patch in workarounds._PATCHES]


def test_a_patch_holds_only_in_its_releases_and_is_undone_after_an_error():
    before = targets()
    with pytest.raises(KeyError), workarounds.patched():
        changed = [new is not old for new, old in zip(targets(), before)]
        raise KeyError
    assert changed == [patch.needed for patch in workarounds._PATCHES] and any(changed)
    assert targets() == before
