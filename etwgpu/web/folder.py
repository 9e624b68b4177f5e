"""Writes into a folder that may hold the user's own files, and edits of ours."""

import contextlib
import hashlib
import json
import re
from pathlib import Path

from etwgpu.errors import Error
from etwgpu.plan.codec import Json
from etwgpu.serialization.files import replacing

MANIFEST = "model.json"
# The digest of each file, as it was written.
RECORD = "etwgpu-files.json"
_HASHED = re.compile(r"[a-z]+-([0-9a-f]{16})\.(bin|json|js)")
# Version 0.1 kept no record, and these were its files.
_UNRECORDED = {
    "etwgpu.d.ts": "ddd3d9cf7c941769",
    "etwgpu.js": "62a904a6ff2ccb49",
    "index.html": "f6de0991ec87f8f2",
    "page.js": "83a02f33de811294",
    "shell.js": "c96e058949e715bb",
    "style.css": "43e9514e36f4d307",
}


class Folder:
    """It replaces and deletes only what is still as we wrote it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.written: list[str] = []
        # The names that we would have written, but that hold the user's own.
        self.kept: list[str] = []
        # An interrupted write leaves either of two versions.
        self._digests = {name: [digest] for name, digest in _UNRECORDED.items()}
        with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
            self._digests |= {k: list(v) for k, v in json.loads((path / RECORD).read_bytes()).items()}
        if not self._is_ours(MANIFEST) and not self._has_unrecorded_manifest():
            raise Error(
                f"{path / MANIFEST} is not as etwgpu wrote it, and a site needs that name. "
                "Move it away, or choose another folder."
            )

    def put_hashed(self, pattern: str, contents: bytes) -> Json:
        """Under a name that follows from the contents, so that no cache can give others."""
        digest = hashlib.sha256(contents).hexdigest()
        self._write(name := pattern.format(digest[:16]), contents)
        return {"file": name, "bytes": len(contents), "sha256": digest}

    def put(self, name: str, contents: bytes) -> None:
        if name != MANIFEST and not self._is_ours(name):
            self.kept.append(name)
            return
        self._digests[name] = [*self._digests.get(name, ()), _digest(contents)]
        self._record()
        self._write(name, contents)
        self._digests[name] = [_digest(contents)]

    def finish(self) -> None:
        """Deletes the hashed files of earlier versions."""
        self._record()
        for old in self.path.iterdir():
            hashed = _HASHED.fullmatch(old.name)
            if hashed and old.name not in self.written and _digest(old.read_bytes()) == hashed[1]:
                old.unlink()

    def _is_ours(self, name: str) -> bool:
        file = self.path / name
        return not file.exists() or (
            file.is_file() and _digest(file.read_bytes()) in self._digests.get(name, ())
        )

    def _has_unrecorded_manifest(self) -> bool:
        with contextlib.suppress(OSError, ValueError, TypeError):
            found = json.loads((self.path / MANIFEST).read_bytes())
            return MANIFEST not in self._digests and {"version", "plans", "shards"} <= set(found)
        return False

    def _record(self) -> None:
        present = {
            name: digests for name, digests in self._digests.items() if digests != [_UNRECORDED.get(name)]
        }
        self._write(RECORD, json.dumps(present, indent=1).encode())

    def _write(self, name: str, contents: bytes) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"Cannot write {self.path}: {error.strerror}.") from error
        with replacing(self.path / name) as out:
            out.write(contents)
        if name not in self.written:
            self.written.append(name)


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]
