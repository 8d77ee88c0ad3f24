"""What is measured, in order. Targets and published figures are an H100 SXM's.

Models are in bfloat16 unless a row says otherwise.
docs/benchmarks.md has the sources of the published ones.
"""

from ..load import Workload
from .baselines import Ceiling, Transformers
from .bench import PRODUCT_CEILING, READ_CEILING, Part
from .experts import EXPERTS_PARTS
from .kernels import Attention, Batch, Kernel, Linear, PeerKernel, Step
from .latents import LATENT_KERNELS
from .recurrence import RECURRENT_KERNELS
from .serving import Cost, Idle, Launch, Serving
from .streams import STREAM_KERNELS

CEILINGS = (
    Ceiling(READ_CEILING, "GB/s", "read_rates"),
    Ceiling(PRODUCT_CEILING, "TFLOP/s", "product_rates"),
    Ceiling("pinned copy", "GB/s", "copy_rates"),
)


def decode(sequences: int, keys: int, published: float) -> Kernel:
    name = f"decode attention, {sequences} x {keys}"
    attention = Attention(name, "8b", Batch(sequences, 1, keys - 1))
    return Kernel(attention, published, allowance=1, memory_bound=True)


KERNELS = (
    Kernel(Attention("prefill attention, 8 x 1024", "8b", Batch(8, 1024, 0)), 201.2),
    Kernel(Attention("prefill attention, 1 x 8192", "8b", Batch(1, 8192, 0)), 912.2, allowance=1.1),
    decode(1, 1024, 11.7),
    decode(1, 32768, 57.0),
    decode(64, 2048, 186.7),
    decode(512, 256, 214.1),
    Kernel(Linear("linear 4096 to 12288, 1 row", 1, 4096, 12288), 35.6),
    Kernel(Linear("linear 4096 to 12288, 64 rows", 64, 4096, 12288), 37.0),
    Kernel(Linear("linear 4096 to 12288, 4096 rows", 4096, 4096, 12288), 515.2),
)

# PyTorch has no such kernels. The other rows show what a type, or prefill over one, costs.
CACHE_KERNELS = (
    Kernel(
        Attention("decode attention, 64 x 2048, FP8 cache", "8b", Batch(64, 1, 2047), "fp8"),
        98.4,
        allowance=98 / 98.4,
        memory_bound=True,
    ),
    Kernel(
        Attention("decode attention, 64 x 2048, NVFP4 cache", "8b", Batch(64, 1, 2047), "nvfp4")
    ),
    Kernel(Attention("prefill attention, 1 x 8192, FP8 cache", "8b", Batch(1, 8192, 0), "fp8")),
)

STEPS = (
    Step("8B step: decode 1", "8b", Batch(1, 1, 192)),
    Step("8B step: decode 1024", "8b", Batch(1024, 1, 192)),
    Step("8B step: prefill 4 x 2048", "8b", Batch(4, 2048, 0)),
    Step("1B step: decode 1", "1b", Batch(1, 1, 192)),
)

PLAIN_ONE = Transformers("transformers: 8B, batch 1", "8b", Workload(1, 128, 128))
PLAIN_MANY = Transformers("transformers: 8B, batch 512", "8b", Workload(512, 128, 128))
PLAIN_SMALL = Transformers("transformers: 1B, batch 1", "1b", Workload(1, 128, 128))

ONE = Serving(
    "8B, batch 1",
    "8b",
    Workload(1, 128, 128, requests=4),
    target=180,
    published=158,
    memory_bound=True,
    baseline=PLAIN_ONE.name,
)
SATURATED = Serving(
    "8B, 128/128, saturated",
    "8b",
    Workload(1024, 128, 128, requests=2048),
    target=17000,
    published=14540,
    baseline=PLAIN_MANY.name,
)
# An H100's cache holds about 190 such sequences.
LONG = Serving("8B, 2048/128", "8b", Workload(160, 2048, 128, requests=240), target=2000)
SMALL = Serving(
    "1B, batch 1",
    "1b",
    Workload(1, 128, 128, requests=8),
    target=900,
    published=680,
    memory_bound=True,
    baseline=PLAIN_SMALL.name,
)
SAMPLED = Serving(
    "1B, batch 1, top_p 0.95",
    "1b",
    Workload(1, 128, 128, requests=8, sampling={"temperature": 1, "top_p": 0.95}),
)

FP8, MXFP4 = ("--quantization=fp8",), ("--quantization=mxfp4",)


def all_fp8(name: str, workload: Workload, target: float, published: float) -> Serving:
    flags = (*FP8, "--kv-cache-dtype=fp8")
    return Serving(name, "8b", workload, target, published, flags=flags, weight_bits=8, cache="fp8")


QUANTIZED = (
    Serving("8B FP8, batch 1", "8b", ONE.workload, 290, 166, True, FP8, weight_bits=8),
    Serving("8B FP8, saturated", "8b", SATURATED.workload, None, 28312, flags=FP8, weight_bits=8),
    all_fp8("8B FP8, FP8 cache, saturated", SATURATED.workload, 29000, 28312),
    # An H100's cache holds about 480 such sequences at their full length.
    all_fp8("8B FP8, FP8 cache, 1000/1000", Workload(448, 1000, 1000), 15220, 15220),
    Serving("8B MXFP4, batch 1", "8b", ONE.workload, 400, 255, True, MXFP4, weight_bits=4.25),
    Serving("8B MXFP4, batch 32", "8b", Workload(32, 128, 128), flags=MXFP4, weight_bits=4.25),
)

IDLE = tuple(
    Idle(f"{model.upper()}, batch {n}: idle", model, Workload(n, 16, outputs), at_most=2)
    for model, n, outputs in [
        ("8b", 1, 128),
        ("8b", 16, 128),
        ("8b", 128, 128),
        ("8b", 1024, 96),
        ("1b", 1, 512),
        ("1b", 1024, 256),
    ]
)

PARTS = (
    Part("ceilings", "The card's ceilings", CEILINGS, uses_torch=True),
    Part(
        "transformers",
        "transformers' own generation",
        (PLAIN_ONE, PLAIN_MANY, PLAIN_SMALL),
        uses_torch=True,
    ),
    Part("serving", "Serving, over HTTP", (ONE, SATURATED, LONG, SMALL, SAMPLED)),
    Part(
        "deterministic",
        "The cost of --deterministic",
        tuple(Cost(row, "--deterministic", at_most=5) for row in (ONE, SATURATED, LONG)),
        needs=("serving",),
    ),
    Part("quantized", "Serving quantized weights and caches", QUANTIZED),
    Part("idle", "The device's idle time between steps", IDLE),
    Part("launch", "Launch", (Launch("8B, launch to first token", "8b", at_most=5, published=38),)),
    Part(
        "pytorch",
        "PyTorch's fastest kernels",
        tuple(PeerKernel(row.operation) for row in KERNELS),
        uses_torch=True,
    ),
    Part("kernels", "Rouse's kernels", KERNELS + CACHE_KERNELS, needs=("pytorch",)),
    Part("steps", "Where a step's time goes", STEPS),
    *EXPERTS_PARTS,
    Part("recurrence", "A recurrent layer", RECURRENT_KERNELS),
    Part("latents", "Latent attention", LATENT_KERNELS),
    Part("streams", "Residual streams and sparse attention", STREAM_KERNELS),
)
