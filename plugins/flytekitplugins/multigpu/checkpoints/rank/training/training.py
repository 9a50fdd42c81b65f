"""One training in one rank: where it resumes, and when its state is saved. Every rank makes the same calls."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ....protocol.messages import AskedForCheckpoint, Progressed, Resumed
from ....sections import slow_section
from ....settings.platform import RESUME_FROM
from ....system import disk
from ...core import volumes
from ...core.messages import SaveId
from ...core.training_messages import CountUploads, SnapshotKept, StoreSnapshot
from .. import session as sessions
from ..sigterm import StopRequest
from . import choosing, local, own_files, pace, random_state
from .choosing import Snapshot
from .finite import Weights
from .identity import Identity
from .local import LocalSnapshots, Record
from .peers import PeerFailed, Peers

Writer = Callable[[Path], None]

_WRITE_TIMEOUT = 3600.0
_MOMENTS_OF_ADAM = 2


@dataclass(frozen=True)
class _Written:
    """By one pod."""

    files: Sequence[str] = ()
    own_files: Sequence[str] = ()
    cost: float = 0.0
    trained: float = 0.0


@contextlib.contextmanager
def _without_crc() -> Iterator[None]:
    """It takes half of the time of `torch.save`, and `torch.load` does not look at it."""
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


class Training:
    def __init__(
        self,
        identity: Identity,
        peers: Peers,
        users_handlers: Callable[[Any], Iterable[Any]] = lambda handler: [handler],
        *,
        is_asked_for: bool = False,
    ) -> None:
        """Unless the user's code `is_asked_for` it, a state that cannot be saved gives only a warning."""
        self._identity, self.peers = identity, peers
        # Ranks may come here by different ways, as when only the first runs a search.
        self.key = peers.broadcast(identity.key, 0)
        self.weights = Weights(())
        self._is_asked_for = is_asked_for
        self._session = sessions.current()
        self._local = LocalSnapshots(sessions.scratch_dir().parent / "snapshots" / self.key)
        self._sigterm = StopRequest(users_handlers, lambda: True)
        self._record = Record(0, 0, (), peers.size)
        self._times = pace.Times()
        self._since = self._agreed_at = time.monotonic()
        self._agreements = pace.Agreements()
        self._expected_size = self._largest_size = 0
        self._own_paths: Sequence[str | Path] | None = None
        """Not None while some are yet to be stored."""
        self._copies: Sequence[str] = ()
        self._kept: StoreSnapshot | None = None
        self._is_saved, self._has_failed, self._is_paused = True, False, False
        self._warned: set[str] = set()

    @property
    def trained(self) -> float:
        """Seconds, in all rounds."""
        return self._times.trained + time.monotonic() - self._since

    @property
    def next_serial(self) -> int:
        return self._record.serial + 1

    def resume(self, *, keeps_own_files: bool = False) -> Snapshot | None:
        """Only the first pod keeps the library's own files up to date, unless this one `keeps_own_files` too."""
        self._session.tell(AskedForCheckpoint())
        stored = own_files.find(self._session, self.key)
        found = choosing.newest(self.key, stored, self._local, self._session, self.peers)
        if stored.put_back:
            folders = {folder: volumes.identify(Path(folder)) for folder in set(map(os.path.dirname, stored.put_back))}
            shared = self.peers.broadcast(set(folders.values()), 0)
            copies = [path for path in stored.put_back if folders[os.path.dirname(path)] not in shared]
            self._copies = () if keeps_own_files else copies
        if self.peers.is_first_in_pod:
            self._local.drop_old_trainings()
        # No stored snapshot's serial is given out again.
        serial = max((each.era for each in (stored.own, stored.plain) if each), default=0)
        if found is None:
            self._record = replace(self._record, serial=serial)
            if stored.inherits_others:
                self._warn(
                    f"This training begins from nothing, since none that {RESUME_FROM} names was called from the same "
                    "functions and loops. If it should go on from one, give those their old names and values."
                )
            return None
        self._record = replace(found.record, serial=max(serial, found.record.serial))
        self._times, self.weights.finite_at = replace(found.record.times), found.record.step
        self._identity.has_begun()
        self._session.tell(Resumed(found.record.step))
        if self.peers.rank == 0:
            where = "the pods' disks" if isinstance(found, choosing.InPods) else "the blob store"
            self._session.say(f"Resuming from the snapshot of step {found.record.step}, from {where}.")
        return found

    def begin(self, owners: Iterable[object], *, saves_frozen: bool = True) -> None:
        """When the state is loaded, and steps are about to be made. `owners` are the modules and optimizers."""
        self.weights = Weights(owners, self.weights.finite_at)
        trained = self.weights.size(with_frozen=False)
        self._expected_size = self.weights.size(with_frozen=saves_frozen) + _MOMENTS_OF_ADAM * trained
        self._since = self._agreed_at = time.monotonic()
        self._sigterm.listen()

    def own_files_changed(self, paths: Sequence[str | Path]) -> None:
        """The library has saved on the user's schedule. `paths` are all that a resume needs of that."""
        self._own_paths, self._is_saved, self._has_failed = paths, False, False

    def step_ended(self, step: int, write: Writer, *, can_save: bool = True) -> None:
        """Saves if it is time to. After SIGTERM, it saves and raises."""
        self._identity.has_begun()
        if self._is_paused:
            self._sigterm.listen()
        self._is_saved = self._is_paused = False
        is_urgent = self._own_paths is not None and not self._has_failed
        if not self._agreements.count_step() and not is_urgent:
            return
        self._sigterm.listen()
        now = time.monotonic()
        wait = min(self._since + self._times.interval - now, pace.AGREEMENT_INTERVAL)
        upload_is_due = self._times.is_upload_due(self.trained)
        stops, cannot, upload_is_due, took, wait = self._agree(
            self._sigterm.received, not can_save, upload_is_due, (now - self._agreed_at) * 1e6, wait * 1e6
        )
        is_due = wait <= 0 or is_urgent
        if cannot and (stops or is_due):
            return  # They agree again after the next step.
        if stops:
            self.finish(step, write)
        elif is_due and self._own_paths is not None:
            # Training does not wait for a slow store, and a newer checkpoint of the user's takes this one's place.
            if self._count_uploads() < 2:
                self._save(step, write, upload=True)
        elif is_due:
            self._save(step, write, upload=bool(upload_is_due and not self._count_uploads()))
        self._agreements.plan(took / 1e6, self._record.times.interval if is_due else wait / 1e6)
        self._agreed_at = time.monotonic()

    def finish(self, step: int, write: Writer) -> None:
        """Stores the state as it is, so that a restart trains nothing again. Raises if any rank has had SIGTERM."""
        if not self._is_saved:
            self._save(step, write, upload=True)
        if self._kept:
            self._store(self._kept)
        if self._agree(self._sigterm.received)[0]:
            self._sigterm.close()
            raise self._sigterm.exception(SystemExit(143))
        self._sigterm.close()

    def pause(self) -> None:
        """No further step may come, so SIGTERM takes its usual course until one has ended."""
        self._is_paused = True
        self._sigterm.pass_on()

    def close(self) -> None:
        """However the training has ended. A SIGTERM that is yet to be acted on takes its usual course."""
        self._drop_copies()
        self._sigterm.pass_on()

    def _agree(self, *values: float) -> list[Any]:
        return self.peers.greatest([int(value) for value in values])

    def _count_uploads(self) -> int:
        """In the pod that has most under way."""
        own = self._session.ask(CountUploads(key=self.key)) if self.peers.is_first_in_pod else 0
        return int(self._agree(int(own or 0))[0])

    def _save(self, step: int, write: Writer, *, upload: bool) -> None:
        trained, began = self.trained, time.monotonic()
        folder = self._local.directory / f"{self._session.round}-{self.next_serial}"
        with random_state.unchanged():  # Saving must not change the training, whatever its hooks draw.
            is_written = self._prepare(step, upload) and self._write(folder, write)
        if is_written:
            self._complete(step, folder, upload, trained, began)
        self._times.trained = trained
        # After a failure, the pod tries less and less often.
        self._times.cost = time.monotonic() - began + (0 if is_written else min(2 * self._times.cost, 1.0))
        self._since, self._own_paths = time.monotonic(), None if is_written else self._own_paths
        self._has_failed = not is_written

    def _prepare(self, step: int, upload: bool) -> bool:
        """Whether there is room. Raises FloatingPointError."""
        size, is_first = self._largest_size or self._expected_size, self.peers.is_first_in_pod
        spoilt = self.weights.spoilt()
        # As much again stays free, for the user's own files.
        is_spoilt, lacks_room = self._agree(bool(spoilt), is_first and not self._local.has_room(2 * size))
        if is_spoilt:
            self.weights.require_finite(step, self.peers.gather(spoilt))
        if not lacks_room:
            return True
        self._warn(
            f"A pod has no room for two snapshots of {size / 1e6:,.0f} MB, so the job takes fewer. To give it more, "
            "point FLYTE_MULTIGPU_SCRATCH_DIR at a larger volume."
        )
        if not upload:
            return False
        if is_first and self._local.has_room(size - self._local.size()):
            self._local.keep_only(None)
            self._kept = None
        return not self._agree(is_first and not self._local.has_room(size))[0]

    def _write(self, folder: Path, write: Writer) -> bool:
        failure, text = None, ""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with slow_section("taking a snapshot", timeout=_WRITE_TIMEOUT), self.peers.on_own_gpu(), _without_crc():
                write(folder)
        except PeerFailed:
            pass  # That rank says so below.
        except Exception as error:
            failure, text = error, f"{type(error).__name__}: {error}"[:500]
        if not self._agree(failure is not None)[0]:
            return True
        is_ours = failure is not None and (not self._is_asked_for or disk.is_full(self._local.directory))
        outcomes = self.peers.gather((text, is_ours))
        if self.peers.is_first_in_pod:
            shutil.rmtree(folder, ignore_errors=True)
        if failure and not any(is_ours for _, is_ours in outcomes):
            raise failure
        self._warn(f"A snapshot failed, so a restart may lose more: {max(text for text, _ in outcomes)}")
        return False

    def _complete(self, step: int, folder: Path, upload: bool, trained: float, began: float) -> None:
        is_first, has_own = self.peers.is_first_in_pod, self._own_paths is not None
        own = own_files.listed(self._own_paths or ()) if is_first else {}
        files = local.files_in(folder) if is_first else []
        pods = self.peers.gather(_Written(files, list(own), time.monotonic() - began, trained))
        trained = max(pod.trained for pod in pods)
        self._times.uploaded_at = trained if upload else self._times.uploaded_at
        serial = self.next_serial
        self._record = Record(
            step,
            serial,
            tuple(sorted({path for pod in pods for path in pod.files})),
            self.peers.size,
            serial if has_own else self._record.own_serial,
            pace.Times(max(pod.cost for pod in pods), trained, self._times.uploaded_at),
        )
        self._is_saved, self.weights.finite_at = True, step
        if not is_first:
            return
        with contextlib.suppress(OSError):  # Any one pod's will do.
            self._record.write(folder)
        # One that goes with the library's own files may be far smaller than the next.
        self._largest_size = max(self._largest_size, sum((folder / path).stat().st_size for path in files))
        # Pods that share a volume see the same files, and the first of them stores those.
        taken = {path for pod in pods[: self.peers.rank] for path in (*pod.files, *pod.own_files)}
        stored = [*(path for path in files if path not in taken), *[local.RECORD] * (self.peers.rank == 0)]
        self._kept = StoreSnapshot(
            key=self.key,
            save=SaveId(self._session.round, serial, step),
            files={path: str(folder / path) for path in stored},
            own_files={path: file for path, file in own.items() if path not in taken},
            has_own_files=has_own,
        )
        if upload:
            self._store(self._kept)
        else:
            self._session.tell(SnapshotKept(self._kept))
        if self.peers.rank == 0:
            self._session.tell(Progressed(step, is_stored=False))
        self._local.keep_only(folder.name)
        if has_own:
            self._drop_copies()

    def _store(self, request: StoreSnapshot) -> None:
        self._kept = None
        try:
            self._session.ask(request)
        except (OSError, ValueError) as error:
            self._session.say(f"The snapshot of step {request.save.step} is not stored: {error}", warning=True)

    def _drop_copies(self) -> None:
        """Nothing renews them on this pod, and they would turn up in a folder that the task returns."""
        copies, self._copies = self._copies, ()
        for path in copies if self.peers.is_first_in_pod else ():
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _warn(self, text: str) -> None:
        if self.peers.rank == 0 and (kind := text[:20]) not in self._warned:
            self._warned.add(kind)
            self._session.say(text, warning=True)
