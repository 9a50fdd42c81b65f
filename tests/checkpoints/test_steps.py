"""From whichever step `checkpoints.steps` resumes, it ends as the plain loop does. One rank, in this process."""

import collections
import dataclasses
import itertools
import logging
import multiprocessing
import random
import shutil
import signal
import time
import types
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
import tqdm
from click.testing import CliRunner
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from flytekitplugins.multigpu import checkpoints
from flytekitplugins.multigpu.checkpoints.core.format import root_of
from flytekitplugins.multigpu.checkpoints.loop.state import State, _checksums
from flytekitplugins.multigpu.checkpoints.rank.sigterm import StopRequest
from flytekitplugins.multigpu.checkpoints.rank.training.peers import PeerFailed, Peers
from flytekitplugins.multigpu.cli import checkpoints as cli

pytestmark = pytest.mark.filterwarnings("ignore")


class Points:
    loaded = 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        Points.loaded += 1
        return torch.tensor([index / 8, 1.0]) + torch.randn(2) / 10 + random.random() / 10 + numpy.random.rand() / 10


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.tensor([index / 8, 1.0]) for index in torch.randperm(8).tolist())


class Shuffler:
    """A batch sampler with a generator of its own."""

    def __init__(self):
        self.generator = numpy.random.default_rng(1)

    def __len__(self):
        return 3

    def __iter__(self):
        yield from self.generator.permutation(6).reshape(3, 2).tolist()


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Points(), 2, shuffle=True)


DATA = {
    "shuffled": lambda: DataLoader(Points(), 2, shuffle=True),
    "generator": lambda: DataLoader(Points(), 2, True, generator=torch.Generator().manual_seed(1), drop_last=True),
    "distributed": lambda: DataLoader(Points(), 2, sampler=DistributedSampler(Points(), 1, 0)),
    "batch_sampler": lambda: DataLoader(Points(), batch_sampler=Shuffler()),
    "workers": lambda: DataLoader(Points(), 2, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Points(), 2, shuffle=True, num_workers=2, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), 2),
    "stateful": stateful,
    "list": lambda: list(torch.randn(3, 2, 2)),
    "endless": lambda: (torch.full((2, 2), number / 10) for number in itertools.count()),
}


def plain_steps(total, data, **_):
    def batches():
        for epoch in itertools.count():
            getattr(getattr(data, "sampler", None), "set_epoch", int)(epoch)
            yield from data

    return zip(range(total), batches(), strict=False)


def train(data="shuffled", crash_at=None, steps=checkpoints.steps, every=1, seen=None, total=11):
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Dropout(0.2), torch.nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    totals = {"losses": [], "best": float("inf")}
    for step, batch in steps(total, DATA[data](), model=model, optimizer=optimizer, scheduler=scheduler, totals=totals):
        (seen if seen is not None else []).append(step)
        1 / (step != crash_at)
        (loss := (model(batch) - random.random()).square().mean()).backward()
        totals["losses"].append(loss.item())
        if (step + 1) % every == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return [p.tolist() for p in model.parameters()], totals, torch.rand(1).item()


@pytest.mark.parametrize("data", DATA)
def test_a_resumed_loop_ends_as_the_plain_one(attempts, data):
    plain, seen = attempts.first(train, data, steps=plain_steps), []
    assert attempts.crashing(train, [2, 4, 5, 8, 9], data=data, seen=seen) == plain
    assert seen == sorted([*range(11), 2, 4, 5, 8, 9])
    assert attempts.next(train, data, crash_at=10) == plain


def test_no_batch_is_loaded_again_and_a_larger_total_goes_on(attempts):
    attempts.first(train, total=3)
    Points.loaded = 0
    longer = attempts.next(train, total=4)
    assert Points.loaded == 1 and longer == attempts.first(train, total=4, steps=plain_steps)


def test_it_never_saves_while_gradients_are_being_accumulated(attempts):
    seen = []
    assert attempts.crashing(train, [5], every=3, seen=seen) == attempts.first(train, every=3, steps=plain_steps)
    assert seen[6] == 3


def folds(crash_at=None, done=()):
    results = {}
    for fold in range(3):
        if fold not in done:
            for step in checkpoints.steps(3, state=(state := {"seen": []})):
                1 / ((fold, step) != crash_at)
                state["seen"].append((fold, step, crash_at is None))
            results[fold] = state["seen"]
    return results


def test_each_loop_resumes_as_itself_also_when_the_code_skips_those_that_are_done(attempts):
    with pytest.raises(ZeroDivisionError):
        attempts.first(folds, crash_at=(1, 2))
    assert attempts.next(folds, done=[0]) == {
        1: [(1, 0, False), (1, 1, False), (1, 2, True)],
        2: [(2, 0, True), (2, 1, True), (2, 2, True)],
    }
    assert attempts.next(folds)[0] == [(0, 0, False), (0, 1, False), (0, 2, False)]


def test_loops_over_objects_of_settings_are_told_apart_by_their_fields(attempts):
    Settings = dataclasses.make_dataclass("Settings", ["steps"])

    def sweep(totals):
        return [list(checkpoints.steps(settings.steps)) for settings in map(Settings, totals)]

    attempts.first(sweep, [2])
    assert attempts.next(sweep, [3, 2]) == [[0, 1, 2], []]


def test_a_loop_for_each_epoch_keeps_the_epoch_that_the_code_has_set(attempts):
    def orders(steps):
        loader, seen = DataLoader(range(6), 3, sampler=DistributedSampler(range(6), 1, 0)), []
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            seen += [batch.tolist() for _, batch in steps(2, loader)]
        return seen

    assert attempts.first(orders, checkpoints.steps) == orders(lambda _, loader: enumerate(loader))


def test_what_a_dict_holds_is_restored_under_its_other_names_too(attempts):
    def program(crash_at=None):
        scale, counts, losses = torch.zeros((), requires_grad=True), numpy.zeros(2), collections.deque(maxlen=9)
        meter, draws, model = types.SimpleNamespace(sum=0), random.Random(0), torch.nn.Linear(1, 1)
        optimizer, todo, nothing = torch.optim.SGD([scale], 0.1), dict.fromkeys(range(5)), torch.zeros(2)
        torch.nn.init.zeros_(model.weight)
        named = {"scale": [scale], "counts": counts, "losses": losses, "meter": meter, "draws": draws, "todo": todo}
        replaced = {"best": {"weight": model.weight.detach()}, "low": nothing, "high": nothing}
        for step in checkpoints.steps(4, model=model, optimizer=optimizer, named=named, replaced=replaced):
            1 / (step != crash_at)
            optimizer.zero_grad()
            (scale - draws.random()).square().backward()
            optimizer.step()
            losses.append(scale.item())
            counts += 1
            meter.sum += step
            del todo[step]
            model.weight.data += 1
            replaced |= {"low": replaced["low"] - 1, "high": replaced["high"] + 1}
            if step == 0:
                replaced["best"] = {"weight": model.weight.detach().clone()}
        return str([scale, counts, losses, meter, todo, nothing, model.weight, replaced])

    assert attempts.crashing(program, [2, 3]) == attempts.first(program)


def test_tensors_with_the_same_values_in_other_places_are_each_ranks_own():
    masks = torch.eye(3000, dtype=torch.int32)[[1, 2, 1022, 2990, 1]]
    assert len(set(_checksums(dict(enumerate(masks))).values())) == 4


def test_a_rank_whose_state_dict_raises_still_meets_the_others_and_tells_them(tmp_path):
    def write(rank, model):
        peers = Peers()
        peers.rank, peers.size, peers.uses_torch = rank, 2, False
        peers._horovod = types.SimpleNamespace(allgather_object=lambda value, name: sent.insert(0, value) or sent)
        State({"model": model}).write(tmp_path, peers, None)

    sent, broken = [], torch.nn.Linear(1, 1)
    broken.state_dict = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        write(1, broken)
    with pytest.raises(PeerFailed, match="rank 1 raised ZeroDivisionError"):
        write(0, torch.nn.Linear(1, 1))
    assert len(sent) == 2


def test_no_snapshot_is_taken_before_each_worker_of_a_resumed_stream_has_delivered(attempts):
    class Forgetful(IterableDataset):
        """As that of `datasets`, it takes up a state only once it is read."""

        place = start = 0

        def __iter__(self):
            for self.place in range(self.start + 1, 9):  # noqa: B020
                yield self.place

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.start = state["place"]

    def program(crash_at=None):
        state = {"seen": []}
        for step, batch in checkpoints.steps(6, DataLoader(Forgetful(), num_workers=2), state=state):
            1 / (step != crash_at)
            state["seen"].append(batch.item())
        return state["seen"]

    assert attempts.crashing(program, [2, 3]) == [1, 1, 2, 2, 3, 3]


def test_a_child_of_a_training_can_be_terminated():
    def wait(started):
        started.set()
        time.sleep(60)

    context, request = multiprocessing.get_context("fork"), StopRequest(lambda handler: [handler], lambda: True)
    child = context.Process(target=wait, args=[started := context.Event()])
    request.listen()
    child.start()
    request.close()
    assert started.wait(60)
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM


@pytest.mark.parametrize("wrap", [lambda steps: steps, tqdm.tqdm], ids=["variable", "progress_bar"])
def test_sigterm_is_not_put_off_after_a_break_though_the_code_keeps_the_steps(attempts, wrap):
    attempts.first(int)  # Signals need the main thread.
    usual, steps = signal.getsignal(signal.SIGTERM), wrap(checkpoints.steps(5))
    for expected in (0, 1):
        for step in steps:
            assert step == expected and signal.getsignal(signal.SIGTERM) != usual
            break
        assert signal.getsignal(signal.SIGTERM) == usual
    assert [*steps] == [2, 3, 4] and signal.getsignal(signal.SIGTERM) == usual


@pytest.mark.slow
@pytest.mark.parametrize("is_stateful", [False, True])
def test_what_accelerate_has_prepared_resumes(attempts, is_stateful):
    import accelerate

    def program(crash_at=None, steps=checkpoints.steps):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        torch.manual_seed(0)
        options = accelerate.DataLoaderConfiguration(use_stateful_dataloader=is_stateful)
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=options)
        model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))
        optimizer, loader = torch.optim.Adam(model.parameters(), 0.1), DataLoader(torch.randn(10, 2), 2, shuffle=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for step, batch in steps(14, loader, model=model, optimizer=optimizer):
            1 / (step != crash_at)
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        return [parameter.tolist() for parameter in model.parameters()]

    try:
        assert attempts.crashing(program, [3, 5, 8, 11]) == attempts.first(program, steps=plain_steps)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()


class Fold:
    def __init__(self, name):
        self.name = name


def test_loops_without_a_plain_variable_tell_their_trainings_apart_too(attempts):
    def program(chosen):
        trained, count = [], 0
        while count < 2:
            if count == chosen:
                trained.append(list(checkpoints.steps(1)))
            count += 1
        for folds in (numpy.eye(2), [Fold("a"), Fold("b")], ["/data/a/train.csv", "/data/b/train.csv"]):
            for _fold in folds[chosen : chosen + 1]:
                trained.append(list(checkpoints.steps(1)))
        return trained

    assert attempts.first(program, 0) == attempts.next(program, 1) == [[0]] * 4
    assert attempts.next(program, 0) == [[]] * 4


def test_two_branches_are_one_training_and_two_calls_in_a_row_are_two(attempts):
    def count(total):
        return list(checkpoints.steps(total))

    def program(is_resumed):
        if is_resumed:  # noqa: SIM108
            first = count(3)
        else:
            first = count(2)
        return first, count(4)

    assert attempts.first(program, False) == ([0, 1], [0, 1, 2, 3])
    assert attempts.next(program, True) == ([2], [])


def diverge(value, seen):
    model = torch.nn.Linear(2, 2)
    model.mask = torch.nn.Parameter(torch.tensor([0.0, float("-inf")]))
    model.register_buffer("largest", torch.zeros(1))
    optimizer, scaler = torch.optim.SGD([model.weight], 0.1), torch.amp.GradScaler("cpu")
    for step in checkpoints.steps(6, model=model, optimizer=optimizer, scaler=scaler):
        seen.append(step)
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(2)).sum() * (float("inf") if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        model.largest.fill_(float("inf"))
        if step == 3:
            model.bias.data[0] = value
    return scaler.get_scale()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_weights_that_are_not_finite_replace_nothing_and_a_skipped_step_is_saved(attempts, value):
    with pytest.raises(FloatingPointError, match=r"After step 4, bias held NaN or infinite.*that of step 3 stands"):
        attempts.first(diverge, value, [])
    assert attempts.next(diverge, 3e38, seen := []) == 2**15 and seen == [3, 4, 5]


def test_a_new_execution_goes_on_and_says_when_it_cannot(attempts, caplog, tmp_path):
    with pytest.raises(ZeroDivisionError):
        attempts.first(train, crash_at=4)
    address, seen = root_of(attempts.prefix), []
    attempts.first(train, seen=seen, resume_from=address)
    assert seen[0] == 4
    with caplog.at_level(logging.WARNING, "flytekitplugins.multigpu"):
        attempts.first(folds, resume_from=address)
    assert "This training begins from nothing" in caplog.text

    assert "4 of steps-" in CliRunner().invoke(cli.command, ["list", address]).output
    assert "step 4" in CliRunner().invoke(cli.command, ["fetch", address, str(tmp_path / "copy")]).output
    state = {"model.0.weight": torch.zeros(32, 2)}
    torch.distributed.checkpoint.load(state, checkpoint_id=tmp_path / "copy", no_dist=True)
    assert state["model.0.weight"].any()


def test_a_pod_keeps_one_snapshot_and_one_without_room_trains_on(attempts, monkeypatch, caplog):
    def kept():
        return [len(list(checkpoints.scratch_dir().parent.glob("snapshots/*/*"))) for _ in checkpoints.steps(4)]

    assert attempts.first(kept) == [0, 1, 1, 1]
    plain, usage = attempts.first(train, steps=plain_steps), shutil.disk_usage(Path.cwd())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with caplog.at_level(logging.WARNING, "flytekitplugins.multigpu"):
        assert attempts.first(train) == plain
    assert caplog.text.count("has no room") == 1


def test_the_codes_own_files_keep_their_crc(attempts):
    def program():
        for step in checkpoints.steps(2, model=torch.nn.Linear(1, 1)):
            torch.save(torch.ones(4), f"{step}.pt")
        return zipfile.ZipFile("1.pt").testzip()

    assert attempts.first(program) is None


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: checkpoints.steps(1e5), TypeError, "must be a whole number, not 100000.0"),
        (lambda: checkpoints.steps(3, epoch=1), TypeError, "put plain values into a dict"),
        (lambda: checkpoints.steps(3, nets={"g": torch.nn.Linear(1, 1)}), TypeError, "a keyword of its own"),
        (lambda: checkpoints.steps(3, torch.nn.Linear(1, 1)), TypeError, "a loader or a list"),
        (lambda: list(checkpoints.steps(3, iter([1, 2]))), ValueError, "no batch in epoch 1"),
        (lambda: list(checkpoints.steps(3, state={"loop": (n for n in "ab")})), TypeError, "cannot pickle"),
    ],
)
def test_bad_input_is_refused_with_the_remedy(attempts, call, error, text):
    with pytest.raises(error, match=text):
        attempts.first(call)


def test_ranks_that_have_not_joined_are_told_to(attempts, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        attempts.first(checkpoints.steps, 3)


def test_outside_a_task_it_only_counts():
    with pytest.warns(UserWarning, match="stores nothing"):
        assert list(checkpoints.steps(3, "ab")) == [(0, "a"), (1, "b"), (2, "a")]
