"""A Trainer script that knows nothing of this package, on 3 MB of state: trainer.py [SAVE_STEPS]"""

import os
import sys

import torch
from events import clock_steps
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

set_seed(0)
config = GPT2Config(vocab_size=2048, n_positions=16, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
arguments = TrainingArguments(
    "out",
    max_steps=10**6,
    save_steps=int(sys.argv[1]) if sys.argv[1:] else TrainingArguments.save_steps,
    save_total_limit=2,
    per_device_train_batch_size=2,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
    report_to="none",
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(config.vocab_size, (1024, config.n_positions))]
trainer = Trainer(AutoModelForCausalLM.from_config(config), arguments, train_dataset=data)
fetches = clock_steps(trainer.model, lambda: trainer.state.global_step, gpu_seconds=0.04)
trainer.get_batch_samples = fetches(trainer.get_batch_samples)  # It holds a collective, whose time varies widely.
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if os.path.isdir("out") else None)
