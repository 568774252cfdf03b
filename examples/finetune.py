"""Fine-tunes a 4-bit mixture-of-experts model with LoRA on its attention and its experts.

python examples/finetune.py
python examples/finetune.py --text notes.txt --steps 200 --length 512 --output adapter
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import onednn_ops

HELD_OUT = 8  # pieces of the text
Pieces = list[dict[str, torch.Tensor]]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number above 0; got {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Train an adapter on a quantized model, save it, reload it, and merge it.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub id or a folder")
    add("--weights", default="int4", help="the format in which the model is trained")
    add("--text", type=Path, help="a file to learn, in place of Python's language reference")
    add("--steps", type=positive, default=20, help="each takes one piece of the text")
    add("--length", type=positive, default=128, help="a piece's tokens")
    add("--rank", type=positive, default=16, help="the adapter's")
    add("--learning-rate", type=float, default=5e-4, help="AdamW's")
    add("--output", type=Path, help="a folder in which to keep the adapter")
    add("--stock", action="store_true", help="train with stock PEFT, on the dequantized model")
    add(
        "--device",
        default=torch.accelerator.current_accelerator(check_available=True) or "cpu",
        help="cpu, xpu or cuda",
    )
    return parser.parse_args()


def pieces_of_text(arguments: argparse.Namespace) -> Pieces:
    """In a fixed, shuffled order."""
    reference = "\n".join(dict.fromkeys(topics.values()))
    text = arguments.text.read_text(encoding="utf-8-sig") if arguments.text else reference
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text)["input_ids"])
    if len(tokens) < (HELD_OUT + 1) * arguments.length:
        raise SystemExit(f"the text's {len(tokens)} tokens must fill --length {HELD_OUT + 1} times")
    pieces = tokens.unfold(0, arguments.length, arguments.length)
    order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": piece, "labels": piece} for piece in pieces[order]]


def base_model(arguments: argparse.Namespace) -> Any:
    options = {"dtype": torch.bfloat16, "device": arguments.device}
    model = onednn_ops.load(arguments.model, weights=arguments.weights, **options)
    if not arguments.stock:
        return model
    stock = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    stock.load_state_dict(onednn_ops.dequantize(model).state_dict())
    return stock.to(arguments.device)


@torch.no_grad()
def report(when: str, model: Any, held_out: Pieces) -> None:
    tokens = torch.stack([piece["input_ids"] for piece in held_out]).to(model.device)
    loss = model.eval()(tokens, labels=tokens, use_cache=False).loss
    print(f"held-out loss {when}: {loss:.4f}", flush=True)


def train(arguments: argparse.Namespace, pieces: Pieces, folder: str) -> None:
    config = peft.LoraConfig(
        r=arguments.rank,
        lora_alpha=arguments.rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    base = base_model(arguments)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, config)
    report("before", model, pieces[:HELD_OUT])
    settings = TrainingArguments(
        folder,
        max_steps=arguments.steps,
        learning_rate=arguments.learning_rate,
        per_device_train_batch_size=1,
        save_strategy="no",
        report_to=[],
        use_cpu=model.device.type == "cpu",
    )
    Trainer(model, settings, train_dataset=pieces[HELD_OUT:]).train()
    report("after", model, pieces[:HELD_OUT])
    model.save_pretrained(folder)


def main() -> None:
    arguments = parse_arguments()
    pieces = pieces_of_text(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        folder = str(arguments.output or scratch)
        train(arguments, pieces, folder)
        model = peft.PeftModel.from_pretrained(base_model(arguments), folder)
    report("reloaded", model, pieces[:HELD_OUT])
    report("merged", model.merge_and_unload(), pieces[:HELD_OUT])


if __name__ == "__main__":
    main()
