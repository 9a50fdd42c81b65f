"""Reads an archive once, in bounded memory, into a list of members and one run of their bytes."""

from __future__ import annotations

import contextlib
import gzip
import itertools
import os
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, cast

from .address import PICKLE_NAME
from .entry import EntryWriter
from .errors import BadArchive
from .settings import BUNDLE_MAX_SIZE, BundleSettings, format_size
from .tree import MAX_PATH_BYTES, ArchiveMember, Tree, quoted, relative_path

MAX_HEADER_BYTES = 64 * 1024
_MAX_GLOBAL_HEADERS = 64
_CHUNK = 2**20
_LATEST_MTIME = 2**33
# tarfile takes 50 microseconds for an entry. From here on it is worth learning at once whether there are too many.
_MANY_ENTRIES = 5000
_EXTENDED_HEADERS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)


def unpack_tar(archive: IO[bytes], writer: EntryWriter, settings: BundleSettings) -> list[ArchiveMember]:
    """Raises `BadArchive`, or `OSError` from the writer."""
    tree = Tree(settings.max_entries)
    with _reporting_damage():
        stream = _Inflated(archive, settings.max_size)
        with stream.reading_header():
            tar = tarfile.TarFile(fileobj=cast(IO[bytes], stream))
        for number in itertools.count(1):
            with stream.reading_header():
                header = tar.next()
            if header is None:
                break
            if number == _MANY_ENTRIES:
                tree.expect(_count_entries(archive, settings))
            if len(tar.pax_headers) > _MAX_GLOBAL_HEADERS:
                raise BadArchive(f"it has more than {_MAX_GLOBAL_HEADERS} global headers")
            _add(header, tar, tree, writer, settings.max_size)
            tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header.
        # tarfile takes a damaged or missing header for the end of the archive.
        if stream.last_header_block != bytes(tarfile.BLOCKSIZE):
            raise BadArchive("it is truncated or damaged (the tar data has no proper end)")
        stream.drain()
    return list(tree.members.values())


def unpack_pickle(archive: IO[bytes], writer: EntryWriter, settings: BundleSettings) -> list[ArchiveMember]:
    """flytekit reads this kind compressed, so it is only checked and copied."""
    with _reporting_damage():
        _Inflated(archive, settings.max_size).drain()
    archive.seek(0)
    while chunk := archive.read(_CHUNK):
        writer.write(chunk)
    return [ArchiveMember(PICKLE_NAME, "file", 0o644, os.fstat(archive.fileno()).st_mtime, size=writer.size)]


def _count_entries(archive: IO[bytes], settings: BundleSettings) -> int:
    """Never too high: it reads only each header's type and size, and stops at anything unusual."""
    position, offset, entries = archive.tell(), 0, 0
    archive.seek(0)
    with contextlib.suppress(EOFError, gzip.BadGzipFile, zlib.error, ValueError), gzip.open(archive) as stream:
        while entries <= settings.max_entries and (header := stream.read(tarfile.BLOCKSIZE))[257:262] == b"ustar":
            kind, size = header[156:157], int(header[124:136].strip(b"\0 "), 8)
            is_extension = kind in _EXTENDED_HEADERS
            padded = size + -size % tarfile.BLOCKSIZE
            offset += tarfile.BLOCKSIZE + padded
            if size < 0 or offset > settings.max_size or (size and not is_extension and kind != tarfile.REGTYPE):
                break
            if size > MAX_HEADER_BYTES and not is_extension:
                stream.seek(offset)
            elif size > MAX_HEADER_BYTES or (b" size=" in stream.read(padded) and is_extension):
                break
            entries += not is_extension
    archive.seek(position)
    return entries


def _add(header: tarfile.TarInfo, tar: tarfile.TarFile, tree: Tree, writer: EntryWriter, max_size: int) -> None:
    path = relative_path(header.name)
    mode = header.mode & 0o1777  # Never setuid or setgid.
    mtime = header.mtime if 0 <= header.mtime < _LATEST_MTIME else 0
    if header.size < 0:
        raise BadArchive(f"{quoted(header.name)} has a negative size")
    if not path:
        if not header.isdir():
            raise BadArchive(f"the entry {quoted(header.name)} would replace the destination itself")
        tree.count()  # The destination's own mode and times are not the bundle's to set.
    elif header.isdir():
        tree.add(ArchiveMember(path, "directory", mode, mtime))
    elif header.issym():
        if not 0 < len(os.fsencode(header.linkname)) <= MAX_PATH_BYTES or "\0" in header.linkname:
            raise BadArchive(f"the link {quoted(path)} has an impossible target")
        tree.add(ArchiveMember(path, "symlink", target=header.linkname))
    elif header.islnk():
        tree.add_hard_link(path, header.linkname)
    elif header.isreg():
        if writer.size + header.size > max_size:
            raise _too_large(max_size)
        tree.add(ArchiveMember(path, "file", mode, mtime, writer.size, header.size))
        content = tar.extractfile(header) if header.issparse() else tar.fileobj
        assert content is not None
        for start in range(0, header.size, _CHUNK):
            wanted = min(_CHUNK, header.size - start)
            chunk = content.read(wanted)
            if len(chunk) < wanted:
                raise EOFError(f"{quoted(path)} ends early")
            writer.write(chunk)
    else:
        raise BadArchive(
            f"{quoted(path)} is a device, a pipe or another special file", "Leave it out and register the task again."
        )


def _too_large(max_size: int) -> BadArchive:
    return BadArchive(
        f"it unpacks to more than {format_size(max_size)}",
        f"Leave data out with .flyteignore, or raise {BUNDLE_MAX_SIZE}.",
    )


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    # tarfile lets the last three through for malformed extended headers.
    except (EOFError, gzip.BadGzipFile, zlib.error, tarfile.TarError, ValueError, IndexError, RecursionError) as error:
        raise BadArchive(f"it is truncated or damaged ({' '.join(str(error).split())[:200]})") from None


class _Inflated:
    """The decompressed bytes, forward only, with the limits that tarfile does not have."""

    def __init__(self, archive: IO[bytes], max_size: int) -> None:
        if archive.read(2) != b"\x1f\x8b":
            raise BadArchive("it is not a gzip file")
        archive.seek(0)
        self._gzip = gzip.GzipFile(fileobj=archive, mode="rb")
        self._max_size = max_size
        self._position = 0
        self._header_end: int | None = None
        self.last_header_block = b""

    @contextlib.contextmanager
    def reading_header(self) -> Iterator[None]:
        self._header_end = self._position + MAX_HEADER_BYTES
        yield
        self._header_end = None

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        self.read(position - self._position)  # Only ever over padding.

    def read(self, size: int) -> bytes:
        if size < 0:
            raise tarfile.ReadError("a header points backwards")
        if self._header_end is not None and self._position + size > self._header_end:
            raise BadArchive(f"one of its headers is larger than {format_size(MAX_HEADER_BYTES)}")
        data = self._gzip.read(size)
        self._position += len(data)
        if self._position > self._max_size:
            raise _too_large(self._max_size)
        if self._header_end is not None:
            self.last_header_block = data
        return data

    def drain(self) -> None:
        """gzip's checksum comes last."""
        while self.read(_CHUNK):
            pass
