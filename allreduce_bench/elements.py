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
IDEMPOTENT = ("min", "max")  # they neither round nor mind an input that comes twice

# The names that nccl-tests uses, and those of training code.
DTYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32"}
DTYPE_ALIASES |= {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
