"""Find a parameter's weights and gradient where DeepSpeed keeps them.

DeepSpeed gives its optimizer flat float32 copies in place of the model's parameters. ZeRO moves each gradient into the
buffers of the ranks that update it, and its stage 3 splits the parameters themselves. This module reads the shards that
this rank holds. DeepSpeed's public `safe_get_full_*` functions do not serve: they gather from all ranks, and copy.
"""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any

import torch

from samerun.frameworks.protocols import Tensor

_GROUP_LISTS = ("bit16_groups", "bf16_groups", "fp16_groups")
"""The names under which DeepSpeed's optimizers list the model's parameters, group by group."""

# Both go by id. A `Shards` keeps its optimizer and its parameters alive, and its engine keeps it alive.
_by_optimizer: weakref.WeakValueDictionary[int, Shards] = weakref.WeakValueDictionary()
_by_parameter: weakref.WeakValueDictionary[int, Shards] = weakref.WeakValueDictionary()

masters: dict[int, Tensor] = {}
"""During an update: this rank's part of each parameter's float32 copy, by the parameter's id."""


def of_optimizer(optimizer: Any) -> Shards | None:
    return _by_optimizer.get(id(optimizer))


def of_parameter(parameter: Tensor) -> Shards | None:
    # DeepSpeed marks each parameter that it splits. Most have no attributes, which is faster to ask than the table.
    return _by_parameter.get(id(parameter)) if parameter.__dict__ else None


def weights(tensor: Tensor) -> Tensor | None:
    """This rank's part of a parameter that stage 3 has emptied. None for any other tensor."""
    return getattr(tensor, "ds_tensor", None)


class Shards:
    """The parameters of one DeepSpeed optimizer, which wraps the user's optimizer."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        groups = next(getattr(wrapper, name) for name in _GROUP_LISTS if hasattr(wrapper, name))
        self.parameters: list[Tensor] = [parameter for group in groups for parameter in group]
        self.are_reduced = False
        """Whether the gradients have been summed over micro-batches and ranks, and not yet used."""
        self._is_hooked = False
        self._unread: list[tuple[int, Tensor]] = []
        self._overflows: dict[int, Tensor] = {}
        _by_optimizer[id(wrapper.optimizer)] = self
        _by_parameter.update({id(parameter): self for parameter in self._split_parameters()})

    def _split_parameters(self) -> list[Tensor]:
        """Without ZeRO there are none, and the gradients stay in `grad`."""
        return [each for each in self.parameters if hasattr(each, "ds_id") or hasattr(each, "_hp_mapping")]

    def stepped(self) -> list[Tensor]:
        """The copies that the user's optimizer is given. Stage 3 takes them out of its groups between updates."""
        in_groups = [tensor for group in self._wrapper.optimizer.param_groups for tensor in group["params"]]
        return list(getattr(self._wrapper, "fp32_partitioned_groups_flat", in_groups))

    def _in_flat_copy(self, parameter: Tensor) -> tuple[Tensor, slice]:
        group, start, size = self._wrapper.grad_position[self._wrapper.get_param_id(parameter)]
        return self._wrapper.fp32_partitioned_groups_flat[group], slice(start, start + size)

    def _whole_copies(self) -> list[Tensor]:
        if not hasattr(self._wrapper, "fp32_groups_flat"):
            return self.stepped()
        groups = zip(self._wrapper.fp32_groups_flat, self._wrapper.fp16_groups, strict=True)
        return [part for flat, group in groups for part in flat.detach().split([each.numel() for each in group])]

    def masters(self) -> dict[int, Tensor]:
        if not self._split_parameters():
            return dict(zip(map(id, self.parameters), self._whole_copies(), strict=True))
        found = {}
        for parameter in self._split_parameters():
            if hasattr(parameter, "ds_id"):
                flat, part = self._in_flat_copy(parameter)
                found[id(parameter)] = flat.detach()[part]
            elif parameter._hp_mapping is not None:
                found[id(parameter)] = parameter._hp_mapping.hp_fragment
        return found

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """This rank's part of the reduced gradient. Once `keep_overflows` has seen one, that number instead."""
        self._read_maxima()
        if id(parameter) in self._overflows:
            return self._overflows[id(parameter)]
        if not self.are_reduced:
            return None
        if hasattr(parameter, "ds_id"):
            if not self._wrapper.offload_optimizer:
                return self._wrapper._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition[parameter.ds_id]
            flat, part = self._in_flat_copy(parameter)
            return flat.grad[part]
        if (mapping := parameter._hp_mapping) is None:  # it lies wholly with other ranks
            return None
        held, address = mapping.get_lp_grad_fragment(parameter._index_in_param_group), mapping.lp_fragment_address
        if held.numel() == address.numel:
            return held
        return held.reshape(-1)[address.start : address.start + address.numel]

    def keep_overflows(self) -> None:
        """From now on, keep the largest magnitude of each gradient that autograd computes here, if it is not finite.

        The reduced gradient shows a NaN only after the last micro-batch, and perhaps only on another rank than the one
        that can tell where it came from.
        """
        if not self._is_hooked:
            self._is_hooked = True
            for parameter in self._split_parameters():
                if parameter.requires_grad:
                    parameter.register_hook(functools.partial(self._measure, id(parameter)))

    def _measure(self, key: int, gradient: Tensor | None) -> None:
        # This is not `own_work`, so that a trace follows a NaN from the gradient into its maximum.
        if gradient is not None and gradient.layout is torch.strided and gradient.numel():
            self._unread.append((key, torch.linalg.vector_norm(gradient.detach(), math.inf)))

    def _read_maxima(self) -> None:
        if self._unread:
            unread, self._unread = self._unread, []
            values = torch.stack([maximum for _, maximum in unread]).tolist()  # one wait for the device
            for (key, maximum), value in zip(unread, values, strict=True):
                if not math.isfinite(value):
                    self._overflows.setdefault(key, maximum)

    def forget_overflow(self, parameter: Tensor) -> None:
        self._read_maxima()
        self._overflows.pop(id(parameter), None)

    def forget_gradients(self) -> None:
        self.are_reduced, self._unread, self._overflows = False, [], {}
