"""Errors of outputs and gradients against float64, on a sample of rows where the whole would be slow.

A batch row's output and gradients need that row and every vector. A vector's gradient needs that vector and the whole
batch. So both are checked at their full contraction lengths.
"""

import torch

import qlayers

SAMPLE = 4
_CHUNK_BYTES = 2**26


def differentiate(function, inputs, upstream):
    """The output, then the gradient of each floating-point input."""
    output = function(*inputs)
    gradients = torch.autograd.grad(output, [x for x in inputs if x.requires_grad], upstream)
    return [output.detach(), *gradients]


def _leaves(inputs, dtype):
    return [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in inputs]


def _widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float64))


def _spread(count, device):
    return torch.linspace(0, count - 1, min(count, SAMPLE), dtype=torch.float64, device=device).long()


def _worst_row(found, exact):
    """The largest ‖error‖ / ‖exact‖ of a row. A row that is exactly zero has no size to compare with."""
    size, error = (x.reshape(len(x), -1).norm(dim=1) for x in (exact, found - exact))
    return (error / torch.where(size < 1e-12, 1, size)).nan_to_num(torch.inf).max().item()


def _compare(found, exact):
    output, *gradients = (_worst_row(*pair) for pair in zip(found, exact, strict=True))
    return {"output": output, "gradients": max(gradients, default=0.0)}


class Judge:
    """Holds the float64 answers for one set of inputs."""

    def __init__(self, workload, inputs, upstream):
        self.workload, self.inputs, self.upstream = workload, inputs, upstream
        rows, columns = (_spread(len(x), x.device) for x in (inputs[0], inputs[-1]))
        self.rows = slice(None) if workload.shared == "tables" else rows
        self.columns = columns if workload.shared == "vectors" else None
        self.exact = self._answers(torch.float64)

    def _formula(self, *inputs):
        return self.workload.exact(*self.workload.constrain(*inputs))

    def _sample(self, tensors):
        if self.columns is None:
            return [x.to_dense()[self.rows] for x in tensors]
        return [*(x[self.rows] for x in tensors[:-1]), tensors[-1][self.columns]]

    def _answers(self, dtype):
        def run(inputs, upstream):
            return differentiate(self._formula, _leaves(inputs, dtype), upstream.to(dtype))

        if self.columns is None:
            return run(self._sample(self.inputs), self.upstream[self.rows])
        *batched, vectors = self.inputs
        by_rows = run([*(x[self.rows] for x in batched), vectors], self.upstream[self.rows])
        few, total = vectors.detach()[self.columns].to(dtype).requires_grad_(), 0
        step = max(1, _CHUNK_BYTES // batched[0][0].nbytes)
        for *chunk, upstream in zip(*(x.detach().split(step) for x in (*batched, self.upstream)), strict=True):
            inputs = [*(x.to(dtype) for x in chunk), few]
            total = total + differentiate(self._formula, inputs, upstream[..., self.columns].to(dtype))[-1]
        return [*by_rows[:-1], total]

    def plain_errors(self):
        """The errors of plain torch in float32."""
        return _compare(self._answers(torch.float32), self.exact)

    def errors(self, results, rival):
        """Judge what `differentiate` returned. A rival's gradients first get the normalisations that it skips."""
        output, *gradients = self._sample(results)
        if rival and self.workload.shared != "tables":
            inputs = _leaves(self._sample(self.inputs), torch.float64)
            gradients = torch.autograd.grad(self.workload.constrain(*inputs), inputs, [x.double() for x in gradients])
        return _compare([output, *gradients], self.exact)


class Reference:
    """Holds a job's whole output and gradients, from the reference back end in float64."""

    def __init__(self, job, trains):
        self.leaves = job.leaves if trains else []
        self.formula = job.ours if trains else job.old  # a frozen net has parameters of its own
        with torch.no_grad():
            self.upstream = upstream = torch.randn_like(self.formula())
        if upstream.is_complex() and upstream.shape[-1] == upstream.shape[-2]:
            self.upstream = upstream = upstream + upstream.mH  # only then do all forms of ρ get the same gradient
        # The job's functions hold their tensors, so those are widened where they are.
        tensors = [*job.leaves, *job.fixed]
        narrow = [x.data for x in tensors]
        for x in tensors:
            x.data = _widened(x.data)
        self.upstream = _widened(upstream)
        self.exact = self._answers()
        self.upstream = upstream
        for x, data in zip(tensors, narrow, strict=True):
            x.data = data

    def step(self, function):
        output = function()
        return [output.detach(), *(torch.autograd.grad(output, self.leaves, self.upstream) if self.leaves else ())]

    def _answers(self):
        with qlayers.use_backend("reference"), torch.set_grad_enabled(bool(self.leaves)):
            return self.step(self.formula)

    def plain_errors(self):
        return self.errors(self._answers())

    def errors(self, results, rival=False):
        """A rival takes a Hermitian input as it is, so only the Hermitian part of that gradient must agree."""
        output, *gradients = results
        for place, x in enumerate(self.leaves if rival else ()):
            if x.ndim > 1 and x.shape[-1] == x.shape[-2] and torch.allclose(x, x.mH, atol=1e-6):
                gradients[place] = (gradients[place] + gradients[place].mH) / 2
        return _compare([output, *gradients], self.exact)
