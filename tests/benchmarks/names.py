"""The words that the suite writes into its results and the report reads back."""

OURS = "qlayers"
OLD = "qlayers in the old spelling"
ONE_THREAD = "qlayers on one thread"
OTHER_ALGEBRA = "qlayers in the other algebra"
PENNYLANE = "PennyLane"

BOTH = "forward+backward"
FORWARD = "forward"
GRAPH = "CUDA graph"

JOB_GROUPS = ("batches", "toolbox", "blocks", "circuits")

GROUPS = {
    "nine": "the nine workloads",
    "batches": "whole jobs on real batches",
    "toolbox": "whole jobs with the toolbox",
    "blocks": "whole jobs with the building blocks",
    "circuits": "parametrised circuits",
    "attention": "attention beside ordinary attention on real vectors",
    "functions": "every other function and layer against plain torch",
    "threads": "the large workloads on one thread",
    "graphs": "the small workloads and the jobs as CUDA graphs",
    "sweep": "sweeps of B, L, D and G",
    "overhead": "tiny calls against the eager expert",
    "entropy": "entanglement entropy",
    "bag": "ComplexEmbeddingBag",
    "precision": 'autocast and the matmul precision "high"',
    "training": "the peak memory of a whole training step",
    "examples": "a training step of the example models that no job covers",
    "largest": "chain-large at the largest batch where naive torch fits",
    "bandwidth": "the speed of a plain copy",
}
