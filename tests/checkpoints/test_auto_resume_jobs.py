"""Each kind of training ends with an undisturbed run's weights, after a crash in mid-epoch and after a lost pod."""

import json
import os
import signal
import time

import pytest
import torch

from flytekitplugins.multigpu import ElasticTorch, SafeHorovod, Timeouts, checkpoints
from harness import needs_root
from toolkit import count_run, own_rank, shared

pytestmark = pytest.mark.slow
WITH_A_SPARE = {"nnodes": 2, "spares": 1, "timeouts": Timeouts(node_lost=10)}


def snapshot_at_every_step():
    """Only the first is uploaded unasked."""
    from flytekitplugins.multigpu.checkpoints.rank.training import pace

    pace.SAVING_SHARE, pace._MOST_STEPS_BETWEEN_AGREEMENTS = 1e9, 1
    pace.Times.is_upload_due = lambda times, _: times.uploaded_at is None


def disturb(run, step):
    """Rank 1 is killed in step 5 of run 0. In step 10 of run 1 the ranks wait for the test to take a pod away."""
    if own_rank() == 0:
        with shared(f"steps-{run}").open("a") as file:
            print(step, file=file)
    if (run, step, own_rank()) == (0, 5, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    if (run, step) == (1, 10):
        print("waiting to be lost", flush=True)
        time.sleep(600)


def start(jobs, function, config):
    helpers = [disturb, snapshot_at_every_step]
    return jobs.start(function, config, helpers=helpers, env={"HF_HUB_OFFLINE": "1"})


def finish(jobs, job, lost, stored):
    """The result, and the step with which each run began."""
    job.wait_for_log("waiting to be lost", count=2)
    job.wait_for_log(f"checkpoint of step {stored} is complete")
    job.pod(lost).lose()
    result = json.loads(job.result())
    return result, [int(path.read_text().split()[0]) for path in sorted(jobs.shared.glob("steps-*"))]


@needs_root
def test_trainer(jobs):
    def finetune() -> str:
        import transformers
        from transformers.trainer_utils import get_last_checkpoint

        run = count_run()
        snapshot_at_every_step()

        class Disturb(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                disturb(run, state.global_step)

        def weights(folder, callbacks):
            last = get_last_checkpoint(folder) if os.path.isdir(folder) else None
            print(f"run {run} finds {last} with {last and sorted(os.listdir(last))}")
            torch.manual_seed(0)
            config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
            model = transformers.GPT2LMHeadModel(config)
            data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (28, 8))]
            options = {"per_device_train_batch_size": 2, "learning_rate": 0.01, "report_to": [], "disable_tqdm": True}
            arguments = transformers.TrainingArguments(
                folder, max_steps=13, save_steps=4, save_total_limit=1, use_cpu=True, ddp_backend="gloo", **options
            )
            trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
            loss = trainer.train(resume_from_checkpoint=last).training_loss
            return [model.lm_head.weight.tolist(), loss, os.listdir(folder)]

        return json.dumps([weights("out", [Disturb()]), weights("undisturbed", [])])

    job = start(jobs, finetune, ElasticTorch(auto_resume=True, **WITH_A_SPARE))
    (resumed, undisturbed), starts = finish(jobs, job, "worker-0", stored=8)
    assert resumed == undisturbed and resumed[2] == ["checkpoint-13"]
    assert starts[0] == 0 and starts[1] in (4, 5) and starts[2] == 8
    for run, step in ((1, 4), (2, 8)):
        found = [line for line in job.logs().splitlines() if f"run {run} finds out/checkpoint-{step} with" in line]
        assert len(found) == 2 and all("optimizer.pt" in line and "rng_state_1.pth" in line for line in found)


@needs_root
def test_lightning(jobs):
    def fit() -> str:
        import lightning

        run = count_run()
        snapshot_at_every_step()

        class Model(lightning.LightningModule):
            def __init__(self, disturbed):
                super().__init__()
                torch.manual_seed(0)
                self.layer, self.disturbed = torch.nn.Linear(4, 1), disturbed
                torch.manual_seed(own_rank())

            def training_step(self, batch):
                if self.disturbed:
                    disturb(run, self.global_step)
                return (self.layer(torch.randn(8, 4) + batch / 8) - 1).square().mean()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), lr=0.1)

        def weights(folder):
            model, last = Model(folder == "out"), f"{folder}/last.ckpt"
            kept = lightning.pytorch.callbacks.ModelCheckpoint(folder, save_last=True)
            options = {"enable_progress_bar": False, "enable_model_summary": False, "callbacks": [kept]}
            trainer = lightning.Trainer(num_nodes=2, devices=1, strategy="ddp", max_epochs=3, **options)
            data = torch.utils.data.DataLoader(range(8), shuffle=True)
            if os.path.exists(last):
                print(f"run {run} finds step {torch.load(last)['global_step']}")
                trainer.fit(model, data, ckpt_path=last)
            else:
                trainer.fit(model, data)
            return [trainer.global_step, model.layer.weight.tolist(), own_rank() or sorted(os.listdir(folder))]

        return json.dumps([weights("out"), weights("undisturbed")])

    job = start(jobs, fit, ElasticTorch(auto_resume=True, **WITH_A_SPARE))
    (resumed, undisturbed), starts = finish(jobs, job, "worker-1", stored=8)
    assert resumed == undisturbed and resumed[0] == 12
    assert starts[0] == 0 and starts[1] in (4, 5) and starts[2] == 10  # The first pod has all of a snapshot.
    assert job.logs().count("run 1 finds step 4") == job.logs().count("run 2 finds step 8") == 2


def loop() -> str:
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler

    run = count_run()
    snapshot_at_every_step()
    dist.init_process_group("gloo")

    def weights(disturbed):
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        optimizer, data = torch.optim.Adam(model.parameters(), 0.1), torch.randn(16, 4)
        loader = DataLoader(data, 2, sampler=DistributedSampler(data))
        torch.manual_seed(own_rank())
        own = {"sum": torch.zeros(32)}
        for step, batch in checkpoints.steps(16, loader, model=model, optimizer=optimizer, own=own):
            if disturbed:
                disturb(run, step)
            if disturbed and (run, step, own_rank()) == (2, 12, 0):
                os.kill(os.getpid(), signal.SIGTERM)
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            own["sum"] += batch.sum()
        dist.all_gather_object(states := [None, None], [own["sum"], *model.state_dict().values()])
        return [[tensor.tolist() for tensor in state] for state in states]

    return json.dumps([weights(True), weights(False)])


@needs_root
def test_a_loop_which_also_stops_at_one_step_on_sigterm(jobs):
    job = start(jobs, loop, ElasticTorch(**WITH_A_SPARE))
    (resumed, undisturbed), starts = finish(jobs, job, "worker-1", stored=1)
    assert resumed == undisturbed and resumed[0] != resumed[1]
    assert starts[0] == 0 and starts[1] in (4, 5) and starts[2:] == [1, 13]
    assert "from the pods' disks" in job.logs() and "snapshot of step 1, from the blob store" in job.logs()


def sharded() -> str:
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    run = count_run()
    snapshot_at_every_step()
    dist.init_process_group("gloo")

    def train(steps, disturbed):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Linear(9, 3))
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for step in steps(8, model=model, optimizer=optimizer):
            if disturbed and own_rank() == 1 and (run, step) in ((0, 2), (1, 5)):
                if run:
                    print("waiting to be lost", flush=True)
                    time.sleep(600)
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            model(torch.full((1, 4), step / 10)).square().sum().backward()  # The same gradient in any world.
            optimizer.step()
        return [parameter.full_tensor().flatten().tolist() for parameter in model.parameters()]

    return json.dumps([dist.get_world_size(), train(checkpoints.steps, True), train(lambda n, **_: range(n), False)])


@needs_root
def test_fsdp_is_resharded_when_the_world_shrinks(jobs):
    job = start(jobs, sharded, ElasticTorch(nnodes="1:2", timeouts=Timeouts(node_lost=10)))
    job.wait_for_log("from the pods' disks")
    job.wait_for_log("checkpoint of step 1 is complete")
    job.wait_for_log("waiting to be lost")
    job.pod("worker-1").lose()
    world, resumed, undisturbed = json.loads(job.result())
    assert world == 1 and resumed == undisturbed and "snapshot of step 1, from the blob store" in job.logs()


def crawl() -> int:
    snapshot_at_every_step()
    run, state = count_run(), {"count": 0}
    for step in checkpoints.steps(12, state=state):
        if step == 2 * run + 2 and run < 5:
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 11 and run == 5:
            raise ValueError("a bug")
        state["count"] += 1
    return state["count"]


def test_snapshots_refill_the_restart_budget_and_the_last_is_stored_when_the_attempt_fails(jobs):
    job = start(jobs, crawl, ElasticTorch())
    assert "FLYTE_MULTIGPU_RESUME_FROM=" in job.error().message and len(job.restarts()) == 5
    assert "checkpoint of step 11 is complete" in job.logs() and "checkpoint of step 10 " not in job.logs()


def elastic() -> str:
    import horovod.torch as hvd

    hvd.init()
    run = count_run()

    def weights(disturbed):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        optimizer = hvd.DistributedOptimizer(optimizer, [(f"{disturbed}.{n}", p) for n, p in model.named_parameters()])

        def train(state):
            while state.batch < 15:
                if disturbed:
                    disturb(run, state.batch)
                optimizer.zero_grad()
                model(torch.full((2,), (state.batch + hvd.rank()) / 10)).square().sum().backward()
                optimizer.step()
                state.batch += 1
                if state.batch % 2 == 0:
                    state.commit()

        (hvd.elastic.run(train) if disturbed else train)(hvd.elastic.TorchState(model, optimizer, batch=0))
        return model.weight.tolist()

    return json.dumps([weights(True), weights(False)])


@needs_root
def test_horovods_commits_reach_the_retry_after_a_crash_and_after_a_lost_pod(jobs):
    jobs.cluster_options["system_retries"] = 1
    config = SafeHorovod(nnodes=2, max_restarts=0, timeouts=Timeouts(node_lost=10))
    env = {"FLYTE_MULTIGPU_AUTO_RESUME": "true"}
    job = jobs.start(elastic, config, helpers=[disturb], env=env, retries=1)
    (resumed, undisturbed), starts = finish(jobs, job, "worker-1", stored=6)
    assert resumed == undisturbed and starts[:2] == [0, 4] and starts[2] in (6, 8, 10)
