"""Which returned `Dir`s get the other ranks' files, and which stay as they were uploaded. test_internals runs these."""

import asyncio
import shutil

import pytest
from flyte.io import Dir

from flytekitplugins.multigpu.adapters.flyte2.returned_directories import ReturnedDirectories


def upload(directories, folder, uri, meanwhile=lambda: None):
    async def put():
        meanwhile()
        return uri

    return Dir(path=asyncio.run(directories.upload(str(folder), put)))


def append(file):
    with file.open("a") as stream:
        stream.write("more")


FINISHING = {
    "nothing": lambda file: None,
    "a new file": lambda file: file.with_name("other").touch(),
    "appending": append,
    "renaming": lambda file: file.rename(file.with_name("other")),
}
REUSING = {
    "a shorter file": lambda file: file.write_text("new"),
    "a longer file": lambda file: file.write_text("new and longer"),
    "rotation": lambda file: (shutil.copy(file, file.with_name("other")), file.unlink()),
}


@pytest.mark.parametrize("change", [*FINISHING, *REUSING])
def test_a_directory_that_is_used_again_is_returned_as_it_was(tmp_path, change, capsys):
    (file := tmp_path / "weights").write_text("the best")
    value = upload(directories := ReturnedDirectories(), tmp_path, "s3://b/1")
    (FINISHING | REUSING)[change](file)
    is_joint = change in FINISHING
    assert len(directories.choose([value], warn=True)) == is_joint == bool(directories.path_of(value))
    assert ("as it was uploaded" in capsys.readouterr().err) != is_joint


def test_only_the_last_upload_of_a_directory_gets_the_other_files(tmp_path):
    directories = ReturnedDirectories()
    values = [upload(directories, tmp_path, f"s3://b/{epoch}") for epoch in range(3)]
    assert [each.uri for each in directories.choose(values, warn=False)] == ["s3://b/2"]


def test_an_upload_goes_on_when_another_rank_renames_its_draft(tmp_path):
    (draft := tmp_path / "draft").touch()

    def rename_once():
        if draft.exists():
            draft.rename(tmp_path / "part")
            draft.read_bytes()

    value = upload(directories := ReturnedDirectories(), tmp_path, "s3://b/1", rename_once)
    assert set(directories.choose(value, warn=False)[0].stamps) == {"draft", "part"}
