"""Trains an inner-product and PReLU network on scikit-learn's digits, beside stock PyTorch.

Then it calibrates the network, and runs it in static int8.

python examples/train_classifier.py
python examples/train_classifier.py --epochs 30 --bfloat16
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

from onednn_ops import linear, nn, quantize

IMAGE, HIDDEN, CLASSES = (1, 8, 8), 128, 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Train one network on onednn_ops and on stock PyTorch, and compare the losses.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--epochs", type=int, default=10, help="passes over the training images")
    add("--learning-rate", type=float, default=0.05, help="of SGD with momentum")
    add("--bfloat16", action="store_true", help="train under autocast")
    add(
        "--device",
        type=torch.device,
        default=torch.accelerator.current_accelerator(check_available=True) or "cpu",
        help="cpu, xpu or cuda",
    )
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error(f"--epochs must be above 0; got {arguments.epochs}")
    return arguments


def our_network() -> torch.nn.Module:
    return torch.nn.Sequential(
        nn.InnerProduct(IMAGE, HIDDEN),
        nn.PReLU(HIDDEN),
        nn.Linear(HIDDEN, HIDDEN),
        nn.PReLU(),
        nn.Linear(HIDDEN, CLASSES),
    )


def stock_copy_of(ours: torch.nn.Module) -> torch.nn.Module:
    stock = torch.nn.Sequential(
        torch.nn.Flatten(),
        torch.nn.Linear(torch.Size(IMAGE).numel(), HIDDEN),
        torch.nn.PReLU(HIDDEN),
        torch.nn.Linear(HIDDEN, HIDDEN),
        torch.nn.PReLU(),
        torch.nn.Linear(HIDDEN, CLASSES),
    )
    for theirs, mine in zip(stock.parameters(), ours.parameters(), strict=True):
        theirs.detach().copy_(mine.detach().view_as(theirs))
    return stock


def train(
    network: torch.nn.Module, data: Dataset[tuple[Tensor, ...]], arguments: argparse.Namespace
) -> list[float]:
    """Each epoch's mean loss. Every call sees the same batches."""
    batches = DataLoader(data, 64, shuffle=True, generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.SGD(network.parameters(), arguments.learning_rate, momentum=0.9)
    means = []
    for _ in range(arguments.epochs):
        losses = []
        for images, labels in batches:
            with torch.autocast(arguments.device.type, torch.bfloat16, arguments.bfloat16):
                loss = torch.nn.functional.cross_entropy(network(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        means.append(torch.stack(losses).mean().item())
    return means


@torch.no_grad()
def in_int8(network: Any, samples: Tensor) -> Callable[[Tensor], Tensor]:
    """uint8 activations, whose ranges are those of `samples`, by int8 weights.

    PReLU stays in float: on codes that have a zero point, it would bend at the wrong place.
    """
    places = range(0, len(network), 2)  # of the layers that multiply
    weights = [quantize(network[place].weight.flatten(1), "int8") for place in places]
    ranges = [quantize(network[:place](samples).flatten(), "uint8") for place in places]

    def run(x: Tensor) -> Tensor:
        for place, weight, seen in zip(places, weights, ranges, strict=True):
            x = network[place - 1](x) if place else x.flatten(1)
            codes = quantize(x, "uint8", scale=seen.scale, zero_point=seen.zero_point)
            x = linear(codes, weight, network[place].bias)
        return x

    return run


@torch.no_grad()
def accuracy(network: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> float:
    return (network(images).argmax(1) == labels).float().mean().item()


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    pixels, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    images = (pixels.float() / 16).reshape(-1, *IMAGE)
    digits = TensorDataset(images.to(arguments.device), labels.to(arguments.device))
    seen, unseen = random_split(digits, [0.8, 0.2])

    ours = our_network()
    networks = [network.to(arguments.device) for network in (ours, stock_copy_of(ours))]
    curves = [train(network, seen, arguments) for network in networks]
    for epoch, (mine, theirs) in enumerate(zip(*curves, strict=True), 1):
        print(f"epoch {epoch:2}: loss {mine:.5f}, stock {theirs:.5f}")
    mine, theirs = (accuracy(network, *digits[unseen.indices]) for network in networks)
    print(f"accuracy on {len(unseen)} unseen images: {mine:.1%}, stock {theirs:.1%}")
    calibrated = in_int8(ours, digits[seen.indices][0])
    print(f"in int8: {accuracy(calibrated, *digits[unseen.indices]):.1%}")


if __name__ == "__main__":
    main()
