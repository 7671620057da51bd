"""A block-sparse product written as ten small products. Its time is all launch overhead, which a graph removes."""

import time

import torch

import amdtune

ROWS, DEPTH, COLUMNS = 200, 100, 512
PATTERN = [(0, 0), (0, 3), (1, 1), (1, 4), (2, 0), (2, 2), (3, 3), (3, 4), (4, 1), (4, 2)]  # of the 5 x 5 blocks


def multiply(out, blocks, x):
    """Adds the sparse matrix times `x` to `out`, which is flat."""
    for index, (row, column) in enumerate(PATTERN):
        target = out[row * ROWS * COLUMNS : (row + 1) * ROWS * COLUMNS].view(ROWS, COLUMNS)
        target.add_(torch.mm(blocks[index], x[column * DEPTH : (column + 1) * DEPTH]))


def operands(device):
    dtype = torch.float32 if str(device) == "cpu" else torch.float16
    blocks = torch.randn(len(PATTERN), ROWS, DEPTH, device=device, dtype=dtype) / 1000
    return blocks.new_zeros(5 * ROWS * COLUMNS), blocks, torch.randn(5 * DEPTH, COLUMNS, device=device, dtype=dtype)


def microseconds(function, args, calls=100):
    began = time.perf_counter()
    for _ in range(calls):
        function(*args)
    args[0][0].item()  # waits for the GPU
    return (time.perf_counter() - began) / calls * 1e6


@torch.inference_mode()
def main():
    args = operands("cuda" if torch.cuda.is_available() else "cpu")
    with amdtune.tuned() as scope:
        microseconds(multiply, args)
    print("Op by op:", scope.report(), sep="\n")

    tuned = amdtune.tuned(multiply, graph=True)
    microseconds(tuned, args)
    print("\nAs a whole call:", amdtune.report(tuned), sep="\n")
    print(f"stock {microseconds(multiply, args):.0f} us, tuned {microseconds(tuned, args):.0f} us")


if __name__ == "__main__":
    main()
