"""Fine-tunes distilgpt2 on a UTF-8 text file with Transformers' Trainer and compressed gradients.

torchrun --nproc-per-node 2 examples/finetune_gpt2.py LICENSE
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import gradwire as gw
from gradwire.integrations.transformers import use_gradwire

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output", default="runs/gpt2")
parser.add_argument("--compression", default="4bit", help="2bit to 8bit, bf16, fp16, auto, exact")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch-size", type=int, default=2, help="on each rank")
parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = tokenizer(args.text.read_text("utf-8-sig"), verbose=False)["input_ids"]
rows = [row for row in torch.tensor(tokens).split(args.length) if len(row) == args.length]
if len(rows) < 10:
    parser.error(f"{args.text} has {len(tokens)} tokens, and {10 * args.length} are needed")
samples = [{"input_ids": row, "labels": row} for row in rows]

trainer = Trainer(
    model=AutoModelForCausalLM.from_pretrained(args.model),
    args=TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=2,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        logging_steps=10,
        save_strategy="no",
    ),
    train_dataset=[sample for index, sample in enumerate(samples) if index % 10],
    eval_dataset=samples[::10],
)
use_gradwire(trainer, compression=None if args.compression == "exact" else args.compression)

trainer.train()
loss = trainer.evaluate()["eval_loss"]
trainer.save_model()

if trainer.is_world_process_zero():
    tokenizer.save_pretrained(args.output)
    print(f"held-out loss {loss:.4f}")
    if trainer.args.world_size > 1:
        traffic = gw.stats(trainer.model)
        print(f"sent {traffic.bytes_sent} bytes a step for {traffic.bytes_uncompressed}")
