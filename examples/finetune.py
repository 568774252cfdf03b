"""Fine-tunes a mixture-of-experts model on onednn_ops and on stock PyTorch, and compares losses.

python examples/finetune.py
python examples/finetune.py --text notes.txt --steps 100 --length 512 --layers 24
"""

import argparse
import itertools
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import onednn_ops.integrations.transformers  # noqa: F401  (registers "onednn_ops")

# Invented, so that no model knows it already.
TEXT = (
    "The harbour of Velmouth has eleven cranes, and each is named after a kind of cheese. The "
    "tallest, Old Gouda, was built in 1931 by Marit Oskelund, who also wrote the town's only "
    "opera. Ships that arrive on a Tuesday pay their fees in lamp oil, and the harbour master "
    "keeps it in a cellar under the bandstand. Every spring the children of Velmouth paint the "
    "lighthouse a new colour, which is chosen by the oldest goat on the island. Last year it "
    "chose violet. The ferry to Little Sarn leaves at a quarter past six, unless the bell of the "
    "drowned chapel is heard, in which case everybody goes home and bakes rye bread until the "
    "wind has turned to the east."
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number above 0; got {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Fine-tune a model's experts in bfloat16, twice, and compare the losses.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub id or a folder")
    add("--text", type=Path, help="a file to learn, in place of a built-in paragraph")
    add("--steps", type=positive, default=8, help="each takes one piece of the text")
    add("--length", type=positive, default=64, help="the tokens that a step predicts")
    add("--layers", type=positive, default=3, help="how many layers' experts are trained")
    add("--learning-rate", type=float, default=1e-4, help="AdamW's")
    add("--stock", default="grouped_mm", help="transformers' experts to compare with")
    add(
        "--device",
        default=torch.accelerator.current_accelerator(check_available=True) or "cpu",
        help="cpu, xpu or cuda",
    )
    return parser.parse_args()


def pieces_of_text(arguments: argparse.Namespace) -> Tensor:
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else TEXT
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text)["input_ids"])
    if len(tokens) <= arguments.length:
        raise SystemExit(f"--length must be less than the text's {len(tokens)} tokens")
    return tokens.unfold(0, arguments.length + 1, arguments.length).to(arguments.device)


def unfreeze_experts(model: torch.nn.Module, layers: int) -> list[Tensor]:
    """Spreads the layers from the first on, so that gradients pass through all the others."""
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    if not experts:
        raise SystemExit("--model has no experts")
    model.requires_grad_(False)
    for index in range(layers):
        experts[index * len(experts) // layers].requires_grad_()
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def finetune(arguments: argparse.Namespace, pieces: Tensor, implementation: str) -> list[float]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.bfloat16, experts_implementation=implementation
    ).to(arguments.device)
    trained = unfreeze_experts(model.train(), arguments.layers)
    # A small update would vanish in bfloat16, so the optimizer works on float32 copies.
    masters = [parameter.detach().float() for parameter in trained]
    optimizer = torch.optim.AdamW(masters, arguments.learning_rate, fused=True)

    losses = []
    for step, piece in zip(range(arguments.steps), itertools.cycle(pieces.unsqueeze(1))):
        loss = model(piece, labels=piece, use_cache=False).loss
        for master, gradient in zip(masters, torch.autograd.grad(loss, trained), strict=True):
            master.grad = gradient.float()
        optimizer.step()
        optimizer.zero_grad()
        for parameter, master in zip(trained, masters, strict=True):
            parameter.detach().copy_(master)
        losses.append(loss.item())
        print(f"{implementation} step {step + 1}: loss {losses[-1]:.4f}", flush=True)
    return losses


def main() -> None:
    arguments = parse_arguments()
    pieces = pieces_of_text(arguments)
    ours, stock = (finetune(arguments, pieces, name) for name in ("onednn_ops", arguments.stock))
    gap = (torch.tensor(ours) - torch.tensor(stock)).abs().max()
    print(f"The losses differ by at most {gap:.4f}")


if __name__ == "__main__":
    main()
