"""What each cache format costs in quality, by the rounding of `append_kv`. It needs no GPU."""

import argparse
import json
import math
import platform
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from kernel_testing.inputs.pretrained import SMOLLM
from kernel_testing.inputs.rounded_cache import STORAGES, RoundedCache


@torch.no_grad()
def compare(model: Any, passages: torch.Tensor) -> list[dict[str, Any]]:
    """Each storage's perplexity, and how far its predictions are from those with bf16."""
    sums = {storage: torch.zeros(3, dtype=torch.float64) for storage in STORAGES}
    for tokens in passages.to(model.device):
        predictions = {
            storage: model(tokens[None, :-1], past_key_values=RoundedCache(storage))
            .logits[0]
            .log_softmax(-1)
            for storage in STORAGES
        }
        usual = predictions["bf16"]
        for storage, predicted in predictions.items():
            loss = torch.nn.functional.nll_loss(predicted, tokens[1:])
            divergence = (usual.exp() * (usual - predicted)).sum(-1).mean()
            same = (predicted.argmax(-1) == usual.argmax(-1)).float().mean()
            sums[storage] += torch.stack((loss, divergence, same)).cpu()
    means = {storage: (total / len(passages)).tolist() for storage, total in sums.items()}
    return [
        {"label": storage, "perplexity": math.exp(loss), "kl": divergence, "same_top": same}
        for storage, (loss, divergence, same) in means.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--length", type=int, default=1024, help="the tokens of a passage")
    parser.add_argument("--output", type=Path, help="write the results here, as JSON")
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "\n".join(dict.fromkeys(topics.values()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    step = len(tokens) // options.passages
    if step <= options.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, too few for so many passages")
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    passages = tokens.unfold(0, options.length + 1, step)[: options.passages]
    rows = compare(model.to("cuda" if torch.cuda.is_available() else "cpu"), passages)
    print(*rows, sep="\n")
    if options.output:
        reference = f"the language reference of Python {platform.python_version()}"
        results = {
            "model": options.model, "text": options.text.name if options.text else reference,
            "passages": len(passages), "length": options.length, "torch": torch.__version__,
            "transformers": transformers.__version__, "rows": rows,
        }  # fmt: skip
        options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
