"""This times whole networks after `convert`, in process, beside the same networks before it.

python -m benchmarks.networks [--only TEXT] [--use TEXT] [--threads N] [--seconds 2]
"""

import argparse
import copy
import functools
import statistics

import torch

import opserve_kernels
from harness.models import MODELS
from harness.timing import print_header, processor, summary, table_row, wall_seconds
from opserve_client.torch import convert

USES = {"batch 1": (1, False), "batch 8": (8, False), "training, batch 4": (4, True)}
THREADS = (1, 2)
LEAST_ROUNDS = 3


def step(model, batch):
    with torch.set_grad_enabled(model.training):
        output = model(batch)
    if model.training:
        model.zero_grad()
        output.square().mean().backward()
    return output


def gain(original, converted, batch, seconds):
    """Return the median of the rounds' ratios, since a machine's speed drifts less within a round than between them."""
    theirs, ours = (functools.partial(step, model, batch) for model in (original, converted))
    torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-3)
    rounds = max(LEAST_ROUNDS, int(seconds / (wall_seconds(ours) + wall_seconds(theirs))))
    return statistics.median(wall_seconds(theirs) / wall_seconds(ours) for _ in range(rounds))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="networks whose name holds this text")
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    parser.add_argument("--use", default="", help=f"columns whose name holds this text: {'; '.join(USES)}")
    parser.add_argument("--threads", type=int, nargs="+", default=THREADS)
    options = parser.parse_args()
    print(f"{processor()}; PyTorch {torch.__version__}")
    uses = {name: use for name, use in USES.items() if options.use in name}
    if not uses or not any(options.only in name for name in MODELS):
        parser.error(f"nothing matches; the networks are {', '.join(MODELS)}, and the uses are {'; '.join(USES)}")
    print_header(f"Speed after convert, with threads: {', '.join(map(str, options.threads))}", ["network", *uses])
    ratios = []
    for name, (build, shape) in MODELS.items():
        if options.only not in name:
            continue
        torch.manual_seed(0)
        original = build()
        converted, cells = convert(copy.deepcopy(original), ops=opserve_kernels), []
        for batch_size, trains in uses.values():
            batch = torch.randn(batch_size, *shape)
            for threads in options.threads:
                torch.set_num_threads(threads)
                ratios.append(gain(original.train(trains), converted.train(trains), batch, options.seconds))
            cells.append(", ".join(f"{ratio:.2f}" for ratio in ratios[-len(options.threads) :]))
        print(table_row([name, *cells]), flush=True)
    print(f"\n{summary(ratios)}")


if __name__ == "__main__":
    main()
