"""The element types and operators. The C core numbers them in this order."""

ITEMSIZE = {
    "float32": 4,
    "float64": 8,
    "float16": 2,
    "bfloat16": 2,
    "int32": 4,
    "int64": 8,
    "int8": 1,
    "uint8": 1,
}
FLOATS = ("float32", "float64", "float16", "bfloat16")
OPS = ("sum", "prod", "min", "max", "avg")
# These operators never round, and an input that is counted twice does not change their result.
IDEMPOTENT = ("min", "max")

# Other names for the types, as nccl-tests and training code write them.
DTYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32"}
DTYPE_ALIASES |= {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def is_16_bits(dtype: str) -> bool:
    """Return whether `dtype` is one of the 16-bit floating-point types."""
    return dtype in FLOATS and ITEMSIZE[dtype] == 2


def widens_partial_sums(dtype: str, op: str) -> bool:
    """Return whether the `stable` algorithm keeps a partial result in twice an element's bytes.

    A partial result of 16-bit floats is kept as a float32. In an average of wider floats, a partial
    result is a pair: the sum, and the sum scaled down by a power of two. The scaled sum is used
    when the plain sum has overflowed.
    """
    if is_16_bits(dtype):
        return op not in IDEMPOTENT
    return dtype in FLOATS and op == "avg"
