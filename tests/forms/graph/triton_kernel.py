import triton
import triton.language as tl


@triton.jit
def add_one(x):
    place = x + tl.program_id(0)
    tl.store(place, tl.load(place) + 1)
