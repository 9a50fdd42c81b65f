"""Which libraries a warm server loads. A real recorder and a real trial each run in a small process, without torch."""

import json
import os
import subprocess
import sys

import pytest

from flytekitplugins.multigpu.protocol import wire
from flytekitplugins.multigpu.warming.agent.expectation import expected_modules
from flytekitplugins.multigpu.warming.agent.knowledge import Knowledge, RecordReader
from flytekitplugins.multigpu.warming.core import digests
from flytekitplugins.multigpu.warming.core.messages import RECORD_FILE, Imported

KEEPS = "holds other values"
# By name: the source, and why it is left out. An empty reason is for one that only imports another.
LIBRARIES = {
    "plain": ("import base, os\nLEVEL = os.environ.get('UNTOUCHED')", None),
    "base": ("def f(): pass\nLIMIT = 1", None),
    "lazy": ("", None),
    "lazy.part": ("import base", None),
    "optional": ("try:\n  import absent\nexcept ImportError:\n  pass", None),
    "brief_file": ("import tempfile\nwith tempfile.TemporaryFile():\n  import innocent", None),
    "innocent": ("", None),
    "renews": ("import os\nPID = os.getpid()\nos.register_at_fork(after_in_child=int)", None),
    "setter": ("import os\nos.environ['OF_SETTER'] = '1'", None),
    "after_setter": ("import os\nos.getenv('OF_SETTER')", None),
    "scans": ("import os\n[k for k, _ in os.environ.items() if k.startswith('SCANS_')]", None),
    "unique_key": ("import uuid\nKEY = f'state_{uuid.uuid4()}'\nTEXT = repr(object())", None),
    "registry": ("from sys import modules", None),
    "late_reader": ("import os\nos.getenv('SET_AFTERWARDS')", None),
    "thread": ("import base, threading\nthreading.Thread(target=threading.Event().wait, daemon=1).start()", "a thread"),
    "native_thread": (
        "import ctypes\nc = ctypes.CDLL(None)\nc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None)",
        "starts a thread",
    ),
    "over_thread": ("import thread, under_it", ""),
    "under_it": ("", None),
    "sock": ("import socket\nS = socket.socket()", "keeps a file or socket open"),
    "child": ("import subprocess\nP = subprocess.Popen(['true'])", "starts a process"),
    "counts_gpus": ("import sys\nsys.modules['torch._C']._cuda_getDeviceCount()", "touches CUDA"),
    "draws": ("import random\nrandom.random()", "random numbers"),
    "generator": ("import random\nR = random.Random()", KEEPS),
    "datasets": ("", None),
    "datasets.fingerprint": ("import random\nfingerprint_rng = random.Random()", None),
    "unique_id": ("import uuid\nID = uuid.uuid4()", KEEPS),
    "pid": ("import os\nclass State: pass\nS = State()\nS.pid = os.getpid()", KEEPS),
    "copies": ("import os\nALL = dict(os.environ)", "reads"),
    "cwd": ("import pathlib\nHERE = pathlib.Path.cwd()", KEEPS),
    "argv": ("import sys\n'--fast' in sys.argv", "reads sys.argv"),
    "stream": ("import logging, sys\nlogging.getLogger('s').addHandler(logging.StreamHandler(sys.stdout))", "stdout"),
    "temporary": ("import tempfile\nT = tempfile.TemporaryDirectory()", "makes a temporary file"),
    "lock": ("import multiprocessing as m\nL = m.get_context('fork').Lock()", "makes a lock"),
    "handler": ("import signal\nsignal.signal(signal.SIGTERM, print)", "signal's handler"),
    "logs": ("import logging\nlogging.basicConfig()", "root logger"),
    "by_rank": ("import os\nos.getenv('LOCAL_RANK')", "reads LOCAL_RANK"),
    "needs_rank": ("import os\nos.environ['RANK']", "reads RANK"),
    "home": ("import os\nos.getenv('LIB_HOME')", "reads LIB_HOME, which the task's code sets first"),
    "unset": ("import os\n'REMOVED' in os.environ", "reads REMOVED"),
    "prefix": ("import os\n[k for k in os.environ if k.startswith('LIB_')]", "reads LIB_HOME"),
    "unfit_setter": ("import os\nos.environ['OF_UNFIT'] = os.getenv('RANK', '')", "reads RANK"),
    "after_unfit": ("import os\nos.getenv('OF_UNFIT')", ""),
    "patched": ("from base import f", KEEPS),
    "constant": ("import base\nTWICE = 2 * base.LIMIT", KEEPS),
    "plugin_host": ("try:\n  import mine\nexcept Exception:\n  pass", "imports your mine"),
    "shadowed_user": ("import vendored", "imports your vendored"),
    "stubbed_user": ("import stubbed", "imports stubbed, which no rank did"),
}
NEVER = {"vendored": "", "stubbed": "", "installed_task": ""}

# What `torch.cuda.is_available()` calls, on a machine without a driver.
NO_GPU = """
import sys, types
sys.modules["torch._C"] = types.SimpleNamespace(_cuda_getDeviceCount=int)
"""
RANK = """
import os, sys, types
from flytekitplugins.multigpu.warming.rank.recording import Recorder
recorder = Recorder()
recorder.install()
recorder.write_to(sys.argv[1])
os.environ["LIB_HOME"] = os.environ["_PRIVATE_NAME"] = "here"
del os.environ["REMOVED"]
os.chdir("own")
sys.path.insert(0, os.getcwd())
sys.modules["stubbed"] = types.ModuleType("stubbed")
import base, mine, installed_task
base.f, base.LIMIT = mine.f, 2
for name in sys.argv[2:]:
    sys.stdout = open(os.devnull, "w") if name == "stream" else sys.__stdout__
    __import__(name)
os.environ["SET_AFTERWARDS"] = "1"
"""
TRIAL = """
import json, sys
from flytekitplugins.multigpu.protocol import wire
from flytekitplugins.multigpu.warming.server.trial import Trial
trial = Trial(wire.decode(sys.stdin.buffer.read()), {"installed_task"}, lambda module: None)
print(json.dumps([trial.run(()), list(sys.modules)]))
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    root = tmp_path_factory.mktemp("warming")
    files = {f"site-packages/{name.replace('.', '/')}/__init__.py": source for name, (source, _) in LIBRARIES.items()}
    files |= {f"site-packages/{name}.py": source for name, source in NEVER.items()}
    files |= {"own/mine.py": "def f(): pass", "own/vendored.py": ""}
    files |= {"rank.py": NO_GPU + RANK, "trial.py": NO_GPU + TRIAL}
    for path, source in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(source)
    pod = {**os.environ, "PYTHONPATH": str(root / "site-packages"), "REMOVED": "1", "TMPDIR": str(root)}
    subprocess.run([sys.executable, "rank.py", root, *LIBRARIES], cwd=root, env={**pod, "RANK": "0"}, check=True)
    knowledge = Knowledge()
    RecordReader(root / RECORD_FILE).read(knowledge)
    for trials in range(1, 5):  # noqa: B007
        plan = wire.encode(knowledge.plan())
        found, loaded = json.loads(subprocess.check_output([sys.executable, "trial.py"], input=plan, cwd=root, env=pod))
        knowledge.left_out.update(found)
        if not found:
            break
    return knowledge.left_out, loaded, trials


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_is_loaded_unless_a_rank_could_tell(outcome, name):
    (left_out, loaded, _), reason = outcome, LIBRARIES[name][1]
    assert (name in loaded) == (reason is None), left_out.get(name)
    assert reason is None or reason in left_out[name]


def test_the_users_code_is_never_loaded_and_one_trial_finds_every_obstacle(outcome):
    _, loaded, trials = outcome
    assert not {"mine", *NEVER}.intersection(loaded)
    assert trials == 2


def test_ranks_that_disagree_are_both_heard_and_a_repeat_is_no_news():
    knowledge = Knowledge()
    for _ in range(2):
        knowledge.news.clear()
        knowledge.learn(Imported({"a": "1", "b": "2"}, ("X",)))
        knowledge.learn(Imported({"a": "1", "b": "3"}, ("Y",)))
    assert knowledge.plan().imports == (Imported({"a": "1", "b": "differs"}, ("X", "Y")),)
    assert not knowledge.news


DYNAMO, DCP = "torch._dynamo", "torch.distributed.checkpoint"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch\n# torch.optim", ()),
        ("from torch.optim.optimizer import register_optimizer_step_post_hook", ()),
        ("from torch import nn, optim\noptim.SGD(parameters)", (DYNAMO,)),
        ("def f():\n  from . import loop", (DYNAMO,)),
        ("def f():\n  run_script('app/loop.py')", (DYNAMO,)),
        ("import app.loop\nfor step in checkpoints.steps(3): pass", (DYNAMO, DCP)),
        ("import app.loop\nos.environ['TORCHINDUCTOR_CACHE_DIR'] = 'x'", ()),
    ],
)
def test_the_source_shows_what_torch_will_import(tmp_path, source, expected):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "main.py").write_text(source)
    (tmp_path / "app" / "loop.py").write_text("torch.optim.Adam(parameters)")
    assert expected_modules("app.main", [tmp_path]) == expected


def test_hugging_faces_file_system_is_the_same_after_a_transfer_and_in_another_thread(monkeypatch):
    from huggingface_hub import hf_file_system as module

    before = digests.digest(module.__spec__)
    monkeypatch.setattr(module._DEFAULT_CALLBACK, "value", 123)
    monkeypatch.setattr(module.hffs, "_fs_token_", "of another thread")
    assert digests.digest(module.__spec__) == before
    monkeypatch.setattr(module, "ANOTHER_VALUE", 1, raising=False)
    assert digests.digest(module.__spec__) != before
