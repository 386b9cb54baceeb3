"""The mean KL divergence from a model's BF16 output head, for each smaller type. Needs the test dependencies.

python tools/bench/head_kl.py smollm2-1.7b [--prompts FILE]

Every position of `dspark bench`'s prompts counts.
"""

import argparse
from pathlib import Path

import torch
import transformers

from dspark.convert.encodings import Q4_0, Q5_0, Q8_0, W4, W6
from dspark.runtime.measure.prompts import load_prompts
from dspark.runtime.models.resolve import find_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path)
    arguments = parser.parse_args()
    texts = [prompt.messages[-1]["content"] for prompt in load_prompts(arguments.prompts)]

    with find_model(arguments.model).source.opened() as folder:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        hidden = torch.cat([model.model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0] for text in texts])
    head = model.lm_head.weight.detach()
    exact = (hidden @ head.T).log_softmax(-1)

    print(f"{len(hidden)} positions")
    for encoding in (W4, Q4_0, Q5_0, W6, Q8_0):
        rounded = (hidden @ torch.from_numpy(encoding.decode(encoding.encode(head.numpy()))).T).log_softmax(-1)
        divergence = (exact.exp() * (exact - rounded)).sum(-1).mean()
        print(f"{encoding.name}: {8 * encoding.block_bytes / encoding.block:.2f} bits, {divergence:.4f}")


if __name__ == "__main__":
    main()
