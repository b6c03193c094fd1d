"""The training loop of all examples. It uses accelerate, so `torchrun` or `accelerate launch` can distribute it."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast, concatenate, gather_object, send_to_device, set_seed
from torch import Tensor, nn
from tqdm.auto import tqdm

from examples.common.cli import InputError

# The model's positional arguments, and the target: a tensor, or a dict or tuple of them for several tasks.
Batch = tuple[Sequence[Any], Any]


@dataclass(frozen=True)
class Split:
    """Some rows of a data set, and a function that turns row numbers into a batch, padding as it needs."""

    rows: Tensor
    load: Callable[[Tensor], Batch]

    @classmethod
    def of_tensors(cls, inputs: Sequence[Tensor], target: Tensor) -> "Split":
        return cls(torch.arange(len(target)), lambda rows: ([x[rows] for x in inputs], target[rows]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, positions: Any) -> "Split":
        return Split(self.rows[positions], self.load)


@dataclass(frozen=True)
class Schedule:
    """AdamW's settings. `batch_size` counts the rows of one step over all processes; `anneal` decays along a cosine."""

    epochs: int
    batch_size: int = 64
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    anneal: bool = False
    max_gradient_norm: float | None = None
    warm_up: float = 0.0  # the fraction of the steps over which the learning rates rise


class Trainer:
    """Trains and runs models on `device` (by default a GPU), in one process or many. Creating it sets all seeds."""

    def __init__(self, device: torch.device | None = None, seed: int = 0) -> None:
        on_cpu = not torch.accelerator.is_available() if device is None else device.type == "cpu"
        if device is not None and device.index is not None and not on_cpu:
            os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)  # accelerate has no argument for it
        unused_parts_allowed = DistributedDataParallelKwargs(find_unused_parameters=True)
        self.accelerator = Accelerator(cpu=on_cpu, kwargs_handlers=[unused_parts_allowed])
        self.device = self.accelerator.device
        self.is_main = self.accelerator.is_main_process
        self.print = self.accelerator.print
        self.shuffler = torch.Generator().manual_seed(seed)
        set_seed(seed)

    def fit(
        self,
        model: nn.Module,
        data: Split,
        schedule: Schedule,
        *,
        loss: Callable[[Any, Any], Tensor] = nn.functional.cross_entropy,
        validate: Callable[[], float] | None = None,
        parameters: Iterable[Any] | None = None,
        title: str = "training",
    ) -> list[dict[str, float]]:
        """Trains `model` in place to lower `loss(model(*inputs), target)`.

        Args:
            model: Left on the trainer's device, in eval mode.
            data: Shuffled for each epoch. Rows that do not fill a batch sit that epoch out, as batch norm needs.
            schedule: How long and how fast.
            loss: A batch's mean loss, from whatever the model returns and whatever the target is.
            validate: Scores the model after each epoch, higher being better; the best epoch's weights are kept.
            parameters: The optimiser's parameter groups, where some need their own rate or decay.
            title: For the progress bar.

        Returns:
            Each epoch's mean `loss` and, with `validate`, its `score`.
        """
        accelerator, processes = self.accelerator, self.accelerator.num_processes
        batch_size = min(schedule.batch_size, len(data)) // processes * processes
        if batch_size == 0:
            raise InputError(f"{len(data)} rows in batches of {schedule.batch_size} cannot feed {processes} processes")
        steps = len(data) // batch_size
        model.to(self.device)
        adam = torch.optim.AdamW(
            parameters or model.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
        )
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, schedule.epochs * steps)
        rising = max(1, int(schedule.warm_up * schedule.epochs * steps))
        ramp = torch.optim.lr_scheduler.LinearLR(adam, 1 / rising, total_iters=rising)
        wrapped, optimizer = accelerator.prepare(model, adam)
        history: list[dict[str, float]] = []
        best_score, best_weights = -math.inf, None
        with tqdm(
            total=schedule.epochs * steps, desc=title, leave=False, disable=None if self.is_main else True
        ) as bar:
            for epoch in range(1, schedule.epochs + 1):
                wrapped.train()
                total = torch.zeros((), device=self.device)
                order = torch.randperm(len(data), generator=self.shuffler)[: steps * batch_size]
                for rows in data.rows[order].view(steps, processes, -1)[:, accelerator.process_index]:
                    inputs, target = send_to_device(data.load(rows), self.device)
                    value = loss(wrapped(*inputs), target)
                    accelerator.backward(value)
                    if schedule.max_gradient_norm is not None:
                        accelerator.clip_grad_norm_(wrapped.parameters(), schedule.max_gradient_norm)
                    optimizer.step()
                    optimizer.zero_grad()
                    ramp.step()
                    if schedule.anneal:
                        cosine.step()
                    total += value.detach()
                    bar.update()
                broadcast(list(model.buffers()))  # each process has updated its own batch norm statistics
                record = {"loss": accelerator.reduce(total, "mean").item() / steps}
                if not math.isfinite(record["loss"]):
                    raise FloatingPointError(f"{title}: the loss became {record['loss']} in epoch {epoch}")
                if validate is not None:
                    record["score"] = float(validate())
                    if record["score"] > best_score:
                        best_score, best_weights = record["score"], copy.deepcopy(model.state_dict())
                history.append(record)
                bar.set_postfix(record)
        if best_weights is not None:
            model.load_state_dict(best_weights)
        model.eval()
        accelerator.free_memory()  # otherwise accelerate keeps every fold's model and optimiser
        return history

    @torch.no_grad()
    def predict(self, model: nn.Module, data: Split, batch_size: int = 64) -> Any:
        """The outputs for `data`, in order and on the CPU: a tensor, or a dict or tuple of them, joined on axis 0."""
        model.to(self.device).eval()
        with self.accelerator.split_between_processes(list(data.rows.split(batch_size))) as share:
            outputs = [model(*send_to_device(data.load(rows)[0], self.device)) for rows in share]
        return concatenate(gather_object(send_to_device(outputs, "cpu")))
