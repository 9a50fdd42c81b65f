"""What piles up with each restart is deleted, and what a round still uses is not."""

import os

from flytekitplugins.multigpu.leftovers.agent.expiry import Expiry


def test_a_temporary_folder_goes_after_three_rounds_without_use(tmp_path):
    root = tmp_path.resolve()
    expiry = Expiry(str(root))
    for name in ("idle", "read", "out/part"):
        (root / name).mkdir(parents=True)
        expiry.named_at_random(str(root / name))
    left = []
    for _ in range(4):
        expiry.round_ended([str(root / "read/file")])
        left.append(sorted(os.listdir(root)))
    assert left[2:] == [["idle", "out", "read"], ["out", "read"]]
    assert (root / "out/part").exists()


def test_the_last_three_folders_of_what_was_set_aside_are_kept(tmp_path):
    expiry = Expiry(str(tmp_path))
    for name in "abcde":
        (tmp_path / name).mkdir()
        expiry.set_aside_in([str(tmp_path / name)])
        expiry.set_aside_in([])
    assert sorted(os.listdir(tmp_path)) == ["c", "d", "e"]


def test_only_a_link_to_a_temporary_file_that_is_gone_is_broken(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    targets = {"gone": temporary / "download", "there": temporary, "elsewhere": tmp_path / "to-be-mounted"}
    for name, target in targets.items():
        (tmp_path / name).symlink_to(target)
    assert [name for name in targets if Expiry(str(temporary)).is_broken_link(str(tmp_path / name))] == ["gone"]
