"""A hand-written loop with DDP and AdamW around a small GPT-2 of Transformers."""

import torch
from events import clock_steps
from transformers import AutoModelForCausalLM, GPT2Config

torch.distributed.init_process_group("gloo")
config = GPT2Config(vocab_size=2048, n_positions=16, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = torch.nn.parallel.DistributedDataParallel(AutoModelForCausalLM.from_config(config))
optimizer = torch.optim.AdamW(model.parameters())
clock_steps(model)

while True:
    tokens = torch.randint(config.vocab_size, (2, config.n_positions))
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
