"""The errors of a contender's output and gradients."""

import torch

import qlayers

TOLERANCE = 1e-5
RIVAL_TOLERANCE = 1e-3  # enough to show that a rival computes the same thing
# Between two float32 runs of millions of maxima, rounding picks a few other winners and so moves their gradients.
GRADIENT_TOLERANCE_IN_FLOAT32 = 1e-2


def _widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float64))


def _relative_error(found, exact, rows):
    """The largest ‖error‖ / ‖exact‖ of a row. A row that is exactly zero has no size to compare with."""
    found, exact = found.to_dense(), exact.to_dense()
    size, error = (x.reshape(rows, -1).norm(dim=1) for x in (exact, found - exact))
    return (error / torch.where(size < 1e-12, 1, size)).nan_to_num(torch.inf).max().item()


class Judge:
    """Holds a job's output and gradients: the reference back end's in float64 if `exact`, or else those of qlayers."""

    def __init__(self, job, trains, exact=True):
        self.job, self.exact, self.leaves = job, exact, job.leaves if trains else []
        with torch.no_grad():
            self.upstream = upstream = torch.randn_like(job.ours())
        if upstream.is_complex() and upstream.shape[-1] == upstream.shape[-2]:
            self.upstream = upstream = upstream + upstream.mH  # only then do all forms of ρ get the same gradient
        if not exact:
            self.answers = self.step(job.ours)
            return
        # The job's functions hold their tensors, so those are widened where they are.
        tensors = [*job.leaves, *job.fixed]
        narrow = [x.data for x in tensors]
        for x in tensors:
            x.data = _widened(x.data)
        self.upstream = _widened(upstream)
        self.answers = self._by_formulas()
        self.upstream = upstream
        for x, data in zip(tensors, narrow, strict=True):
            x.data = data

    def step(self, function):
        """The output, then the gradient of each leaf."""
        output = function()
        return [output.detach(), *(torch.autograd.grad(output, self.leaves, self.upstream) if self.leaves else ())]

    def _by_formulas(self):
        with qlayers.use_backend("reference"):
            return self.step(self.job.from_leaves or self.job.ours)

    def errors(self, results, rival=False):
        """Of what `step` returned.

        A rival's gradients first go through the normalisations that it skips. Each is judged as a whole, since a
        rival need only compute the same thing, and may lose digits in a row whose terms cancel.
        """
        output, *gradients = results
        if rival and self.leaves and self.job.constrain:
            gradients = torch.autograd.grad(self.job.constrain(*self.leaves), self.leaves, gradients)
        pairs = zip(gradients, self.answers[1:], strict=True)
        each = [_relative_error(found, exact, 1 if rival else len(exact)) for found, exact in pairs]
        return {"output": _relative_error(output, self.answers[0], len(output)), "gradients": max(each, default=0.0)}

    def fault(self, results, rival=False):
        """What is wrong with the results, if anything. Three times the error of the formulas in float32 is allowed."""
        errors = self.errors(results, rival)
        allowed = dict.fromkeys(errors, RIVAL_TOLERANCE if rival else TOLERANCE)
        if not self.exact:
            allowed["gradients"] = GRADIENT_TOLERANCE_IN_FLOAT32
        elif any(errors[part] > allowed[part] for part in errors):
            plain = self.errors(self._by_formulas())
            allowed = {part: max(allowed[part], 3 * plain[part]) for part in errors}
        wrong = [f"the error of the {part} is {errors[part]:.1e}" for part in errors if errors[part] > allowed[part]]
        return ", and ".join(wrong) or None
