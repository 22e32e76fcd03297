"""Fine-tune distilgpt2 on Python's documentation, and lose no work to a fault.

    regroup run --nproc-per-node 2 --max-restarts 3 --inject kill:after=30 \
        examples/finetune_distilgpt2.py [STEPS]

Its last line is a digest of the weights, which is the same however many faults it met.
"""

import hashlib
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from regroup.integrations.transformers import RegroupCallback

NAME = "distilbert/distilgpt2"
CONTEXT = 64

args = TrainingArguments(
    output_dir="distilgpt2-python",
    max_steps=int(sys.argv[1]) if sys.argv[1:] else 100,
    per_device_train_batch_size=2,
    logging_steps=10,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),  # Without it, each CPU rank would train alone.
)
ids = AutoTokenizer.from_pretrained(NAME)("\n".join(topics.values()), verbose=False)["input_ids"]
rows = [ids[start : start + CONTEXT] for start in range(0, len(ids) - CONTEXT, CONTEXT)]
model = AutoModelForCausalLM.from_pretrained(NAME)

dataset = [{"input_ids": row, "labels": row} for row in rows]
Trainer(model, args, train_dataset=dataset, callbacks=[RegroupCallback()]).train()

if args.process_index == 0:
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    print("weights", hashlib.sha256(weights.numpy()).hexdigest()[:16])
