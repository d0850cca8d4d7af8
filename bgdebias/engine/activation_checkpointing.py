"""Activation checkpointing (gradient checkpointing) that reduces memory without changing any result.

mmengine's implementation has three faults:

1. A module whose input needs no gradient, such as a backbone, gets no gradients.
2. Batch norm updates its statistics twice per batch. mmaction2's `with_cp` has this fault too.
3. A deep copy of the model, such as a teacher, runs with the weights of the original.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..errors import InputError


class CheckpointedForward:
    """Replaces `module.forward`. It saves only the inputs, and recomputes the activations in the backward pass.

    It is an object instead of a closure, so that a deep copy of the module refers to the copy.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._run_forward(*args, **kwargs)
        # `compile_backend` cannot trace checkpointing. As a decorator, `disable` would slow down the package import.
        return torch.compiler.disable(self._run_checkpointed)(*args, **kwargs)

    def _run_checkpointed(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(self._run_forward, *args, use_reentrant=False, context_fn=self._make_contexts, **kwargs)

    def _run_forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def _make_contexts(self) -> tuple[Any, Any]:
        """Return the context managers for the forward pass and for each recomputation."""
        return nullcontext(), TemporaryBuffers(self.module)


class TemporaryBuffers:
    """A context in which a module updates throwaway copies of its buffers, such as batch norm statistics.

    It is reusable, because several backward passes through one graph each trigger a recomputation.
    """

    def __init__(self, module: nn.Module) -> None:
        self.buffers = [
            (owner, name, buffer) for owner in module.modules() for name, buffer in owner.named_buffers(recurse=False)
        ]

    def __enter__(self) -> None:
        for owner, name, buffer in self.buffers:
            setattr(owner, name, buffer.clone())

    def __exit__(self, *exception_info: object) -> None:
        for owner, name, buffer in self.buffers:
            setattr(owner, name, buffer)


def find_checkpointed_modules(model: nn.Module, names: str | Sequence[str] | None) -> list[nn.Module]:
    """Resolve the dotted `names` in a config's `activation_checkpointing` to submodules of `model`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if isinstance(names, str):
        names = [names]
    if not names:
        return []
    for name in names:
        if not name or name not in modules:
            child_names = ", ".join(child for child, _ in model.named_children())
            raise InputError(
                f"activation_checkpointing names {name!r}, which is not in the model. It has {child_names}."
            )
    return [modules[name] for name in names]


def enable_activation_checkpointing(model: nn.Module, modules: Sequence[nn.Module]) -> None:
    """Checkpoint `modules`, and the blocks of `model` that were built with `with_cp=True`."""
    flagged_modules = [module for module in model.modules() if getattr(module, "with_cp", False)]
    # A backbone passes its flag down to its blocks, so the blocks are the innermost flagged modules.
    blocks = [
        module for module in flagged_modules if sum(submodule in flagged_modules for submodule in module.modules()) == 1
    ]
    for module in flagged_modules:
        module.with_cp = False  # type: ignore[assignment]
    for module in (*modules, *blocks):
        module.forward = CheckpointedForward(module)
