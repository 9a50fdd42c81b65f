"""A blob store in memory, in place of a pod's storage process. Its operations are the real ones.

Each request within an operation takes time, so other pods' requests come in between. One that the agent has given up
on still goes ahead.
"""

import asyncio
import contextlib
import itertools

from flytekitplugins.multigpu.agent import storage_worker
from flytekitplugins.multigpu.storage.errors import Changed, Missing, StoreError, Unavailable, Unsupported
from flytekitplugins.multigpu.storage.store import ABSENT


class Bucket:
    def __init__(self, *, has_conditions=True):
        self.objects = {}
        self.has_conditions = has_conditions
        self.on_change = lambda uri, old, new: None
        self.client = self
        self._versions = itertools.count()

    def store_for(self, uri):
        return contextlib.nullcontext(self.client)

    def get(self, uri):
        if uri not in self.objects:
            raise Missing(uri)
        return self.objects[uri]

    def read(self, uri):
        return self.objects.get(uri, (None,))[0]

    def put(self, uri, data, content_type="", if_version=None):
        if if_version is not None and not self.has_conditions:
            raise Unsupported("no conditions")
        if if_version not in (None, self.objects.get(uri, (None, ABSENT))[1]):
            raise Changed(uri)
        self.on_change(uri, self.read(uri), data)
        self.objects[uri] = data, str(next(self._versions))
        return self.objects[uri][1]

    def delete(self, uri):
        self.on_change(uri, self.read(uri), None)
        self.objects.pop(uri, None)

    def list(self, prefix, *, deep):
        paths = {uri[len(prefix) + 1 :]: len(o[0]) for uri, o in self.objects.items() if uri.startswith(f"{prefix}/")}
        return paths if deep else {path.partition("/")[0]: size for path, size in paths.items()}

    def delete_folder(self, prefix):
        pass


class _NotYet(BaseException):
    pass


class _Replay:
    """Gives an operation the answers that it has had so far, and stops it at its next request."""

    def __init__(self, answers):
        self._answers, self.request = iter(answers), None

    def __getattr__(self, method):
        def ask(*arguments, **options):
            for answer in self._answers:
                if isinstance(answer, StoreError):
                    raise answer
                return answer
            self.request = self.request or (method, arguments, options)
            raise _NotYet

        return ask


class Storage:
    def __init__(self, bucket, container):
        self._bucket, self._container = bucket, container

    async def call(self, operation, uri, text="", *, timeout=60.0, outage=None):
        work = self._container.pod.background(self._serve(storage_worker.StorageRequest(0, operation, uri, text)))
        await asyncio.wait([work], timeout=timeout)
        if not work.done():
            raise Unavailable("it has not answered")
        return work.result().result()

    async def _serve(self, request):
        answers = []
        while True:
            self._bucket.client = replay = _Replay(answers)
            try:
                return storage_worker.StorageReply(0, storage_worker._carry_out(request))
            except StoreError as error:
                return storage_worker.StorageReply.of_error(0, error)
            except _NotYet:
                pass
            finally:
                self._bucket.client = self._bucket
            await asyncio.sleep(self._container.store_latency())
            answers.append(self._answer(*replay.request))

    def _answer(self, method, arguments, options):
        trouble = self._container.store_trouble(is_write=method in ("put", "delete"))
        if trouble == "request lost":
            return Unavailable("it is down")
        try:
            answer = getattr(self._bucket, method)(*arguments, **options)
        except StoreError as error:
            answer = error
        return Unavailable("the answer was lost") if trouble else answer
