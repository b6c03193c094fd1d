"""The words that the suite writes into its results and the report reads back."""

OURS = "qlayers"
ONE_THREAD = "qlayers on one thread"
OTHER_ALGEBRA = "qlayers in the other algebra"

BOTH = "forward+backward"
FORWARD = "forward"
GRAPH = "CUDA graph"

GROUPS = {
    "nine": "the nine workloads",
    "threads": "the large workloads on one thread",
    "graphs": "the small workloads as CUDA graphs",
    "sweep": "sweeps of B, L, D and G",
    "overhead": "tiny calls against the eager expert",
    "entropy": "entanglement entropy",
    "bag": "ComplexEmbeddingBag",
    "window": "windowed measurement",
    "precision": 'autocast and the matmul precision "high"',
    "training": "a whole training step",
    "examples": "a training step of each example model",
    "largest": "chain-large at the largest batch where naive torch fits",
    "bandwidth": "the speed of a plain copy",
}
