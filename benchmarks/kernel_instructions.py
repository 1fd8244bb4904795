"""The instructions of each Triton kernel on sm_90, beside the bytes that it moves. It needs no GPU.

From the repository's root: python -m benchmarks.kernel_instructions
`testing/sass.py` says which instructions count.
"""

import argparse
import math

import torch
import triton

from testing import triton_builds as calls
from testing.sass import aligned_path

BF16, FP16, FP32, INT16, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int16, torch.int8
NAMES = {BF16: "bf16", FP16: "fp16", FP32: "fp32", INT16: "int16", INT8: "int8", None: "no"}
MASTERS, MOMENTS = (FP32, INT16, INT8, None), (FP32, BF16, INT8)

# About how many instructions an H100 can issue, over all its threads, while it moves one byte.
LIMIT = 10

# Each row's label, its call, and the call's dtypes and modes.
ROWS = [
    ("bf16 into fp32", calls.accumulate, (FP32, BF16, False)),
    ("fp32 over bf16", calls.accumulate, (BF16, FP32, True)),
    ("bf16 into compact sums", calls.accumulate, (calls.COMPACT, BF16, False)),
    ("fp32 and bf16 to bf16", calls.add_cast, (BF16, FP32, BF16)),
    ("compact sums and bf16 to bf16", calls.add_cast, (BF16, calls.COMPACT, BF16)),
    *((NAMES[dtype], calls.scale, (dtype,)) for dtype in (FP32, BF16)),
    *(
        (f"{NAMES[dtype]}, p = {p}", calls.power_sums, (dtype, p))
        for p in (2, math.inf, 3)
        for dtype in (FP32, BF16)
    ),
    ("compact sums, p = 2", calls.power_sums, (calls.COMPACT, 2)),
    ("two bf16 rows into fp32", calls.sum_rows, (FP32, BF16, False)),
    ("two bf16 rows into compact sums", calls.sum_rows, (calls.COMPACT, BF16, False)),
    ("two bf16 rows over bf16, no squares", calls.sum_rows_without_squares, (BF16, BF16, True)),
    ("two int8 rows over fp32", calls.sum_int8, (FP32, True)),
    ("fp32, with a residual", calls.pack_int8, (FP32, True)),
    ("bf16, with no residual", calls.pack_int8, (BF16, False)),
    ("AdamW, fp32 weights and moments", calls.adamw, (FP32, FP32, False)),
    *(
        (f"AdamW, {NAMES[master]} master, {NAMES[moment]} moments", calls.lean_adamw, (BF16, master, moment))
        for moment in MOMENTS
        for master in MASTERS
    ),
    ("AdamW, fp16 weights, int8 master and moments", calls.lean_adamw, (FP16, INT8, INT8)),
    ("AMSGrad, int8 master and moments", calls.lean_amsgrad, (BF16, INT8, INT8)),
    ("AdamW, compact sums, fp32 master and moments", calls.lean_adamw_on_compact_sums, (BF16, FP32, FP32)),
    ("AdamW, compact sums, int8 master and moments", calls.lean_adamw_on_compact_sums, (BF16, INT8, INT8)),
    ("Lion, fp32 master and moment", calls.lion, (BF16, FP32, FP32)),
    ("Lion, int8 master and moment", calls.lion, (BF16, INT8, INT8)),
    ("AdEMAMix, fp32 master and moments", calls.ademamix, (BF16, FP32, FP32)),
    ("AdEMAMix, int8 master and moments", calls.ademamix, (BF16, INT8, INT8)),
    ("join, int8 master", calls.masters, (BF16, INT8, False)),
    ("split, int8 master", calls.masters, (BF16, INT8, True)),
    *((f"{NAMES[moment]} momentum", calls.push_momenta, (moment, BF16)) for moment in MOMENTS),
    *((f"Muon's descent, {NAMES[master]} master", calls.descend, (master, BF16)) for master in MASTERS),
]


def print_row(build, label, size):
    path = aligned_path(build["sass"])
    instructions = path.instructions / build["per_thread"]
    ratio = f"{instructions / size:.1f}" if size else ""
    if size and instructions > LIMIT * size:
        ratio = f"**{ratio}**"
    name = build["name"].removesuffix("_kernel")
    cells = f"`{name}`", label, f"{instructions:.1f}", size or "", ratio, build["usage"]["REG"], path.barriers
    print("|", *(f"{cell} |" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("Triton's interpreter builds nothing. Unset TRITON_INTERPRET.")
    compiler, small = calls.Compiler(calls.COUNTED), {}
    print("| Kernel | Case | Instructions | Bytes | Instructions a byte | Registers | Barriers |")
    print("|---|---|" + "---:|" * 5)
    for label, call, choice in ROWS:
        record = compiler.record(call, choice)
        for build in record["builds"]:
            if build["tile"]:
                print_row(build, label, sum(map(sum, record["traffic"])))
            elif build["name"] != "numbers_kernel":  # whose powers are calls
                small.setdefault(build["name"], build)
    for build in small.values():
        print_row(build, "for each tile's sum", None)


if __name__ == "__main__":
    main()
