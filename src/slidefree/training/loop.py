"""The one training loop. It owns precision, accumulation, distribution, checkpoints, resume and logging."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.tracking import get_available_trackers
from accelerate.utils import parse_flag_from_env
from torch import Tensor, nn

from slidefree.errors import InputError, TrainingError
from slidefree.inference.precision import resolve_precision
from slidefree.outputs import exclusive, writing
from slidefree.parallel import map_ahead
from slidefree.progress import progress
from slidefree.provenance import Record
from slidefree.training.checkpoints import checkpoint_record, load_checkpoint, save_checkpoint
from slidefree.training.recipe import LoopSettings
from slidefree.training.tracking import JsonLinesTracker

Figures = dict[str, float]
COLLAPSE_PATIENCE = 50  # Steps in a row.


@dataclass(frozen=True)
class Phase:
    """One optimiser's turn in a step. A GAN has two."""

    name: str
    module: nn.Module
    optimizer: torch.optim.Optimizer
    # From the module as prepared for distribution, and a batch: scalars to log, of which `loss` is minimised.
    # Each part is back-propagated before the next is computed, and must reach every parameter.
    parts: Sequence[Callable[[nn.Module, Any], dict[str, Tensor]]]
    clip_norm: float = math.inf


class Objective(ABC):
    """A method of training. All that it does is a function of the step and of `state`, so that it can resume."""

    name: str
    steps: int
    state: nn.Module  # Every weight and buffer that a checkpoint must hold.
    phases: list[Phase]

    @abstractmethod
    def batch(self, index: int, rank: int, processes: int) -> Any:
        """One process's share of batch number `index`, on the CPU. It is called ahead of time, from threads."""

    @abstractmethod
    def before_step(self, step: int) -> Figures:
        """Set the schedules, and return them for the log."""

    @abstractmethod
    def after_step(self, step: int, figures: Figures) -> str | None:
        """Update what is averaged. Returns what shows a collapse, if anything does."""


@dataclass(frozen=True)
class Run:
    accelerator: Accelerator
    settings: LoopSettings
    folder: Path
    log: JsonLinesTracker

    def checkpoint(self, name: str) -> Path:
        return self.folder / "checkpoints" / f"{name}.safetensors"

    def steps_done(self, name: str, request: Record) -> int:
        """How far an earlier run of the same request came. Any other run's checkpoint is refused, never replaced."""
        stored = checkpoint_record(self.checkpoint(name))
        if stored is None:
            return 0
        ours, theirs = ({"starting weights": r["model_sha256"], **r["settings"]} for r in (request, stored))
        # Only what both know is compared: a setting that a later version adds does not block its resuming.
        if changed := [key for key in theirs if ours.get(key, theirs[key]) != theirs[key]]:
            raise InputError(
                f"{self.folder}: holds a run that differs in {', '.join(changed)}. "
                "Repeat its command to resume it, or give --out another folder."
            )
        return int(stored["step"])

    def train(
        self, objective: Objective, request: Record, validate: Callable[[int], Figures], *, first_step: int = 0
    ) -> None:
        """Take the objective's remaining steps. `first_step` is where they start in the run's log."""
        accelerator, settings = self.accelerator, self.settings
        objective.state.to(accelerator.device)
        optimizers = {phase.name: phase.optimizer for phase in objective.phases}
        path, start = self.checkpoint(objective.name), self.steps_done(objective.name, request)
        if start:
            load_checkpoint(path, objective.state, optimizers)
            if accelerator.scaler is not None and (scale := (checkpoint_record(path) or {}).get("loss_scale")):
                accelerator.scaler.load_state_dict(scale)
        if start == objective.steps:
            return
        self.log.rewind(first_step + start)
        prepared = [accelerator.prepare(phase.module, phase.optimizer) for phase in objective.phases]
        batches = map_ahead(
            lambda index: objective.batch(index, accelerator.process_index, accelerator.num_processes),
            range(start * settings.accumulation, objective.steps * settings.accumulation),
        )
        collapsed = 0
        with progress(
            objective.name if accelerator.is_main_process else None, objective.steps, "step", done=start
        ) as advance:
            for step in range(start, objective.steps):
                began = time.perf_counter()
                seed = np.random.SeedSequence([settings.seed, first_step + step, accelerator.process_index])
                torch.manual_seed(int(seed.generate_state(1)[0]))
                figures, drawn = objective.before_step(step), [next(batches) for _ in range(settings.accumulation)]
                for phase, (module, optimizer) in zip(objective.phases, prepared, strict=True):
                    figures |= self._optimise(phase, module, optimizer, drawn, f"{objective.name}, step {step + 1}")
                sign = objective.after_step(step, figures)
                figures["seconds"] = time.perf_counter() - began
                collapsed = collapsed + 1 if sign else 0
                if collapsed >= COLLAPSE_PATIENCE:
                    raise self._failure(f"{objective.name}, step {step + 1}", f"it collapsed: {sign}")

                done, last = step + 1, step + 1 == objective.steps
                validating = (done % settings.validate_every == 0 or last) and accelerator.is_main_process
                if validating:
                    figures |= {f"validation/{name}": value for name, value in validate(done).items()}
                if validating or done % settings.log_every == 0:
                    accelerator.log(figures, first_step + done)
                if last or (done % settings.checkpoint_every == 0 and not collapsed):
                    if accelerator.is_main_process:
                        record = request | {
                            "step": done,
                            "loss_scale": accelerator.scaler and accelerator.scaler.state_dict(),
                        }
                        save_checkpoint(path, objective.state, {} if last else optimizers, record)
                    accelerator.wait_for_everyone()
                advance(1)
        for module, _ in prepared:
            # With this mark left on it, the next stage's `prepare` would skip it, and it would train in fp32.
            vars(accelerator.unwrap_model(module, keep_fp32_wrapper=False)).pop("_is_accelerate_prepared", None)
        accelerator.free_memory()

    def _optimise(self, phase: Phase, module: nn.Module, optimizer: Any, batches: list[Any], where: str) -> Figures:
        accelerator = self.accelerator
        sums: dict[str, Tensor] = {}
        turns = list(product(batches, phase.parts))
        for turn, (batch, part) in enumerate(turns, 1):
            with nullcontext() if turn == len(turns) else accelerator.no_sync(module):
                losses = part(module, batch)
                accelerator.backward(losses["loss"] / len(batches))
            sums |= {name: sums.get(name, 0) + value.detach().float() / len(batches) for name, value in losses.items()}
        # Averaged over the processes, so that all of them see the same figures and stop together.
        figures = dict(zip(sums, accelerator.reduce(torch.stack(list(sums.values())), "mean").tolist(), strict=True))
        accelerator.unscale_gradients(optimizer)
        norm = float(torch.nn.utils.clip_grad_norm_(phase.module.parameters(), phase.clip_norm))
        # In fp16 an overflowing gradient is routine: the scaler skips that step.
        figures["gradient_norm"] = norm if accelerator.scaler is None or math.isfinite(norm) else 0.0
        if bad := [name for name, value in figures.items() if not math.isfinite(value)]:
            raise self._failure(where, f"{', '.join(bad)} is not finite")
        optimizer.step()
        optimizer.zero_grad()
        return {f"{phase.name}/{name}": value for name, value in figures.items()}

    def _failure(self, where: str, cause: str) -> TrainingError:
        return TrainingError(
            f"{self.folder}: training stopped at {where}, because {cause}. The last good checkpoint, if one was "
            "reached, is kept there. Train into a new --out at a lower rate or, in fp16, with --precision fp32."
        )


@contextmanager
def start_run(folder: Path, settings: LoopSettings) -> Iterator[Run]:
    """Join the other processes, take the folder, and open the trackers."""
    installed = [str(tracker) for tracker in get_available_trackers()]
    if missing := [name for name in settings.trackers if name not in installed]:
        raise InputError(f"--trackers: {missing[0]} is not installed or not known. Install it, or leave it out.")
    device = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU")).device
    AcceleratorState._reset_state()  # It is global, and would hold a second run to the first one's precision.
    precision, log = (
        resolve_precision(settings.precision, device),
        JsonLinesTracker(folder / "log.jsonl"),
    )
    accelerator = Accelerator(
        mixed_precision="no" if precision == "fp32" else precision,
        log_with=[log, *settings.trackers],
        project_dir=str(folder),
    )
    with writing(folder), ExitStack() as stack:
        if accelerator.is_main_process:
            (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
            stack.enter_context(exclusive(folder / "checkpoints" / ".lock", folder))
        accelerator.wait_for_everyone()
        flat = {
            name: str(value) if isinstance(value, tuple | None) else value for name, value in asdict(settings).items()
        }
        accelerator.init_trackers("slidefree", flat)
        for tracker in accelerator.trackers:
            stack.callback(tracker.finish)
        yield Run(accelerator, settings, folder, log)
