"""Fine-tunes a language model on the lines of a text file, with HfArgumentParser and the Trainer.

torchrun --nproc-per-node 2 train_transformers.py --train_file ../../README.md --max_steps 20 --output_dir out
"""

from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers


@dataclass
class ScriptArguments:
    train_file: str = field(metadata={"help": "A text file, with one example in each line."})
    model_name_or_path: str = "distilbert/distilgpt2"
    max_length: int = 32


def main() -> None:
    parser = transformers.HfArgumentParser((ScriptArguments, transformers.TrainingArguments))
    parser.set_defaults(per_device_train_batch_size=2, learning_rate=2e-4, logging_steps=1, save_strategy="no")
    if not torch.cuda.is_available():
        parser.set_defaults(use_cpu=True, ddp_backend="gloo")
    script, training = parser.parse_args_into_dataclasses()

    transformers.set_seed(training.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(script.model_name_or_path)
    tokenizer.pad_token = tokenizer.eos_token
    lines = [line for line in Path(script.train_file).read_text("utf-8").splitlines() if len(line.split()) > 1]
    trainer = transformers.Trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(script.model_name_or_path),
        args=training,
        train_dataset=[tokenizer(line, truncation=True, max_length=script.max_length) for line in lines],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
