"""A Transformers Trainer teaches distilgpt2 the form of a few sentences. It downloads the model, about 350 MB.

pyflyte run examples/finetune_gpt2.py finetune
"""

from pathlib import Path
from typing import NamedTuple

import transformers
from flytekit import current_context, task
from flytekit.types.directory import FlyteDirectory
from spirals import gpu_for_each_rank

from flytekitplugins.multigpu import ElasticTorch


class Finetuned(NamedTuple):
    model: FlyteDirectory
    first_loss: float
    last_loss: float


@task(task_config=ElasticTorch(nproc_per_node=2))
def finetune(base_model: str = "distilbert/distilgpt2", steps: int = 20) -> Finetuned:
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_model)
    tokenizer.pad_token = tokenizer.eos_token
    sentences = [f"Rank {rank} of pod {rank // 8} has finished step {3 * rank}." for rank in range(128)]
    output = Path(current_context().working_directory, "model")
    on_gpu = gpu_for_each_rank()
    trainer = transformers.Trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(base_model),
        args=transformers.TrainingArguments(
            output_dir=str(output),
            max_steps=steps,
            per_device_train_batch_size=2,
            learning_rate=2e-4,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            use_cpu=not on_gpu,
            ddp_backend="nccl" if on_gpu else "gloo",
            ddp_find_unused_parameters=False,
        ),
        train_dataset=[tokenizer(sentence) for sentence in sentences],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Finetuned(FlyteDirectory(str(output)), losses[0], losses[-1])
