"""Streams text from a mixture-of-experts model that runs on onednn_ops.

python examples/generate.py --prompt "Why is the sky blue?"
python examples/generate.py --weights int4
python examples/generate.py --experts grouped_mm    # stock PyTorch, for comparison
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import onednn_ops


class TimedStreamer:
    """Prints the reply as it grows, and notes when the prompt and each new token arrive."""

    def __init__(self, printer: TextStreamer) -> None:
        self.printer = printer
        self.arrivals: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.arrivals.append(time.perf_counter())
        self.printer.put(tokens)

    def end(self) -> None:
        self.printer.end()


def format_name(text: str) -> str:
    """Refuses a wrong name before the model is downloaded."""
    try:
        onednn_ops.quantize(torch.ones(1), text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Stream text from a mixture-of-experts model.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument(
        "--prompt", default="Explain mixture-of-experts models briefly.", help="what to ask"
    )
    parser.add_argument("--max-new-tokens", type=int, default=64, help="the longest reply")
    parser.add_argument(
        "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a hub id or a folder"
    )
    parser.add_argument(
        "--device",
        default=torch.accelerator.current_accelerator(check_available=True) or "cpu",
        help="cpu, xpu or cuda",
    )
    parser.add_argument("--memory", help="what the weights may take on the card, e.g. 10GiB")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--weights",
        type=format_name,
        metavar="FORMAT",
        help="quantize, e.g. to int8, int4 or mxfp4",
    )
    choice.add_argument(
        "--experts", help="run stock transformers with these experts, e.g. grouped_mm or eager"
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    if arguments.experts:
        model = AutoModelForCausalLM.from_pretrained(
            arguments.model, experts_implementation=arguments.experts
        ).to(arguments.device)
    else:
        place = {"device": arguments.device, "memory": arguments.memory}
        model = onednn_ops.load(arguments.model, weights=arguments.weights, **place)
        onednn_ops.optimize(model)  # a folder from `save` comes back as it was, perhaps unoptimized

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt")

    printer = TextStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    streamer = TimedStreamer(printer)
    model.generate(
        **inputs.to(arguments.device),
        max_new_tokens=arguments.max_new_tokens,
        do_sample=False,
        streamer=streamer,
    )

    start, first, *later = streamer.arrivals
    print(f"\n{arguments.experts or 'onednn_ops'} experts on {arguments.device}")
    report("prompt", inputs["input_ids"].shape[1], first - start)
    if later:
        report("decode", len(later), later[-1] - first)


def report(stage: str, tokens: int, seconds: float) -> None:
    print(f"{stage}: {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s")


if __name__ == "__main__":
    main()
