"""This fine-tunes a Hugging Face language model with Accelerate. It knows nothing of arb.

Its arguments are the model's folder, a text file, the number of timed steps, and one or more counts
of tokens for each rank's batch. Rank 0 prints each step's seconds, and the last loss, as JSON.
"""

import json
import sys
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

WARM_UP = 2  # steps; DDP rebuilds its buckets in the second


def main(folder: str, text: str, steps: int, lengths: list[int]) -> None:
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(accelerator.process_index)
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    model, optimizer = accelerator.prepare(model, optimizer)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(Path(text).read_text("utf-8"), return_tensors="pt", verbose=False).input_ids

    def step(length: int) -> tuple[float, float]:
        first = torch.randint(tokens.size(1) - length, ())
        batch = tokens[:, first : first + length]
        began = time.perf_counter()
        loss = model(input_ids=batch, labels=batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began, loss.item()

    for _ in range(WARM_UP):
        step(lengths[0])
    seconds = {}
    for length in lengths:
        seconds[length], losses = zip(*(step(length) for _ in range(steps)))
    if accelerator.is_main_process:  # accelerator.print would print once on each host
        print(json.dumps({"seconds": seconds, "loss": losses[-1]}))
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), [int(word) for word in sys.argv[4:]])
