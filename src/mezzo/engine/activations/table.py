"""Which saved tensors may be packed. An op that is not named here keeps all of its own exact.

Packing moves a value by a share of its block's largest. That is harmless where a gradient is a smooth and bounded
function of the value, or a multiple of it. It is not for probabilities, statistics, divisors or thresholds.
"""

MIN_ELEMENTS = 2**12
"""A smaller tensor saves less than its bookkeeping takes."""

_PACKED = {
    "self": """
        Mm Gelu Silu Mish Softplus Relu LeakyRelu Pow Elu Celu PreluKernel
        MaxPool2DWithIndices MaxPool3DWithIndices AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D Glu
    """,
    "mat1": "Addmm",
    "self mat2": "Bmm",
    "batch1 batch2": "Baddbmm",
    "self other": "Mul",
    "tensor1 tensor2": "Addcmul",
    "result": "Relu Tanh",
    "input": "Convolution NativeLayerNorm FusedRmsNorm NativeGroupNorm NativeBatchNorm CudnnBatchNorm",
    # Queries and keys stay exact. Backward takes exp(query @ key - logsumexp), which would magnify their errors.
    "value output": """
        ScaledDotProductFlashAttention ScaledDotProductFlashAttentionForCpu
        ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention
    """,
    # mezzo's own functions, whose tensors go by their places.
    "0": "mezzo_linear mezzo_convolution mezzo_gelu mezzo_Matmul",
    "2": "mezzo_attention",
}
PACKED: dict[str, set[str]] = {}
"""For the name of a node of autograd's graph, the names of the tensors that it may keep in 8 bits."""
for _tensors, _nodes in _PACKED.items():
    for _node in _nodes.split():
        PACKED.setdefault(_node, set()).update(_tensors.split())

BY_CHANNEL = frozenset({"NativeGroupNorm", "NativeBatchNorm", "CudnnBatchNorm"})
"""These scale each channel up by its own factor, so a block must not mix channels."""

STEEP = frozenset({"Log", "Log2", "Log10", "Sqrt", "Rsqrt", "Reciprocal", "Logit", "Xlogy", "BinaryCrossEntropy"})
"""These weigh their operand's small values most. So do a division and a power below 1."""

POINTWISE = frozenset(
    """
    Add Sub Rsub Mul Div Neg Pow Abs Clamp ClampMin ClampMax Where MaskedFill Relu Softplus Tanh Sigmoid Exp
    ToCopy Clone Alias View UnsafeView ReshapeAlias AsStrided T Transpose Permute Expand Squeeze Unsqueeze Slice Select
    Split SplitWithSizes Unbind Cat Stack WeightNormInterface mezzo_Cast mezzo_Reuse
    """.split()  # noqa: SIM905
)
"""Each of their values comes from one value of each operand."""
