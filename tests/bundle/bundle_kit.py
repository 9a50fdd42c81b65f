"""Archives, trees and processes for the bundle tests."""

import base64
import gzip
import hashlib
import io
import json
import os
import stat
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

DEADLINE = 120
FLYTE_MTIME = 315532800
NOBODY = 54321
CLI = [sys.executable, "-c", "from flytekitplugins.multigpu.cli import main; main()"]

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")


def entry(name, content=b"", *, kind=tarfile.REGTYPE, mode=0o644, target=""):
    header = tarfile.TarInfo(name)
    header.type, header.mode, header.linkname, header.size = kind, mode, target, len(content)
    header.mtime = FLYTE_MTIME
    return header, content


def directory(name, mode=0o755):
    return entry(name, kind=tarfile.DIRTYPE, mode=mode)


def symlink(name, target):
    return entry(name, kind=tarfile.SYMTYPE, target=str(target))


def hard_link(name, target):
    return entry(name, kind=tarfile.LNKTYPE, target=str(target))


def tar_bytes(*entries, format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as tar:
        for header, content in entries:
            tar.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def targz(*entries, **options):
    return gzip.compress(tar_bytes(*entries, **options), compresslevel=1, mtime=0)


def flyte_key(data, name="fast0.tar.gz"):
    return f"project/development/{base64.b32encode(hashlib.md5(data).digest()).decode()}/{name}"


def upload(store, data, name="fast0.tar.gz"):
    """Stores an archive where Flyte would, under its MD5."""
    path = Path(store, flyte_key(data, name))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return str(path)


def snapshot(root):
    found, first_names = {}, {}
    for path in sorted(Path(parent, name) for parent, dirs, files in os.walk(root) for name in dirs + files):
        name, status = str(path.relative_to(root)), path.lstat()
        if stat.S_ISLNK(status.st_mode):
            found[name] = ("link", os.readlink(path))
        elif stat.S_ISDIR(status.st_mode):
            found[name] = ("directory", oct(status.st_mode))
        else:
            twin = first_names.setdefault(status.st_ino, name)
            found[name] = ("file", oct(status.st_mode), status.st_mtime, path.read_bytes(), twin)
    return found


def cache_files(pattern="*"):
    return sorted(Path(os.environ["FLYTE_MULTIGPU_CACHE_DIR"]).glob(f"*/{pattern}"))


def cli(*arguments, **options):
    command = [*CLI, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **options)


def fast_execute(uri, destination, *command, **options):
    return cli("fast-execute", "--additional-distribution", uri, "--dest-dir", destination, "--", *command, **options)


def start_installer(uri, destination, **script):
    command = [sys.executable, Path(__file__).with_name("scripted_installer.py"), uri, destination, json.dumps(script)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def result_of(process):
    output, _ = process.communicate(timeout=DEADLINE)
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def install_unprivileged(uri, destination):
    return result_of(start_installer(uri, destination, uid=NOBODY if os.geteuid() == 0 else None))
