"""Whether an exception is on its way out, judged at a `wait()` and compared with what then happens."""

import runpy
import sys
import textwrap
import traceback

import pytest

from flytekitplugins.multigpu.rank import errors, unwinding

PRELUDE = """
import contextlib, sys
RETRIED = (OSError, LookupError)
class Again(Exception): pass
def work(): raise KeyError("label")
@contextlib.contextmanager
def first():
    try:
        yield
    finally:
        wait()
@contextlib.contextmanager
def skipping():
    try:
        yield
    except KeyError:
        wait()
class Closing:
    def __enter__(self): pass
    def __exit__(self, *error):
        wait()
        return False
class Skipping(Closing):
    def __exit__(self, kind, *_):
        wait()
        return kind is KeyError
def step():
    try: work()
    finally: wait()
def task():
"""

LEAVING = [
    "step()",
    "with first(): work()",
    "with Closing():\n    work()",
    "with contextlib.ExitStack() as stack:\n    stack.callback(wait)\n    work()",
    "try: work()\nexcept Exception:\n    wait()\n    raise",
    "try: work()\nexcept Exception as error:\n    if True:\n        wait()\n    raise RuntimeError from error",
    "try: work()\nexcept KeyError:\n    wait()\n    sys.exit(1)",
    "try: work()\nexcept KeyError:\n    if False:\n        pass\n    else:\n        wait()\n        raise",
    "try: work()\nexcept OSError: pass\nfinally:\n    for _ in 'a':\n        wait()",
    "try: work()\nfinally:\n    try:\n        wait()\n    except RuntimeError:\n        pass",
    "try: step()\nexcept (OSError, Again): pass",
    "try: step()\nexcept Exception:\n    print()\n    sys.exit(1)",
    "try: sys.exit('no data')\nfinally: wait()",
    "try:\n    try: sys.exit(1)\n    finally: wait()\nexcept Exception: pass",
    "with contextlib.suppress(OSError):\n    step()",
]
HANDLED = [
    "try: work()\nexcept KeyError: wait()",
    "try: work()\nexcept KeyError:\n    wait()\n    if False:\n        raise",
    "try: work()\nexcept KeyError:\n    wait()\n    if True:\n        return\n    raise",
    "try: work()\nexcept KeyError:\n    try:\n        pass\n    finally:\n        wait()",
    "try: work()\nexcept KeyError:\n    with Closing():\n        pass",
    "try: work()\nfinally:\n    wait()\n    return",
    "for _ in 'a':\n    try: step()\n    except LookupError: continue",
    "try: step()\nexcept RETRIED: pass",
    "try: step()\nexcept: pass",
    "kinds = KeyError\ntry: step()\nexcept kinds: pass",
    "try:\n    with first():\n        work()\nexcept KeyError: pass",
    "try:\n    try: work()\n    except KeyError:\n        wait()\n        raise Again()\nexcept Again: pass",
    "with contextlib.suppress(KeyError):\n    step()",
    "with skipping():\n    work()",
    "with Skipping():\n    work()",
    "try: sys.exit(0)\nfinally: wait()",
    "def batches():\n    try: yield\n    finally: wait()\nfor _ in batches(): break",
]


def load(tmp_path, body, wait):
    (file := tmp_path / "program.py").write_text(PRELUDE + textwrap.indent(body, "    ") + "\n")
    task = runpy.run_path(str(file), {"wait": wait})["task"]
    return unwinding.calls_the_task(lambda: task())


@pytest.mark.parametrize("body", LEAVING + HANDLED)
def test_the_source_tells_whether_an_exception_will_leave(tmp_path, body):
    verdicts = []

    def wait():
        verdicts.append(errors.is_on_its_way_out(sys.exc_info()[1], list(traceback.walk_stack(sys._getframe(1)))))

    try:
        load(tmp_path, body, wait)()
        has_left = False
    except BaseException as error:
        has_left = getattr(error, "code", 1) != 0
    assert verdicts == [has_left] == [body in LEAVING]


@pytest.mark.parametrize(
    ("body", "is_cause"),
    [
        *((body, True) for body in LEAVING if not body.endswith(("        pass", "Exception: pass"))),
        *((HANDLED[n], False) for n in (0, 1, 6, 10, 13, 14)),
    ],
)
def test_a_collective_that_fails_hides_only_what_was_on_its_way_out(tmp_path, body, is_cause):
    def wait():
        raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")

    with pytest.raises(BaseException) as caught:
        load(tmp_path, body, wait)()
    cause = errors.cause_of(caught.value)
    assert isinstance(cause, KeyError | SystemExit) == is_cause
