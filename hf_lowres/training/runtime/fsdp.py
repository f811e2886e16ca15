"""FSDP: each process holds a shard of the trained weights, their gradients and the optimizer state.

`fully_shard` changes modules in place and cannot be undone, but evaluation and saving need the unsharded model. The
wrapper therefore takes a snapshot of what FSDP changes, and switches the modules between the two snapshots.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hf_lowres.training.training_module import TrainingModule

# Each submodule's class and attributes.
_Snapshot = dict[nn.Module, tuple[type, dict[str, Any]]]
_MUTATED_ATTRIBUTES = ("_parameters", "_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")


def can_shard(module: TrainingModule) -> bool:
    """Return whether every process runs every layer equally often, and nothing else references the weights."""
    model, *other_models = (network.loaded_model for network in module.networks.values())
    has_layerdrop = any(getattr(stack, "layerdrop", 0) for stack in model.architecture.stacks)
    if other_models or has_layerdrop or model.has_adapter or model.spec.manifest.has_two_encoders:
        return False
    return all(objective.allows_sharding for objective in module.objectives.values())


def _take_snapshot(module: nn.Module) -> _Snapshot:
    return {
        submodule: (
            type(submodule),
            {name: value.copy() if name in _MUTATED_ATTRIBUTES else value for name, value in vars(submodule).items()},
        )
        for submodule in module.modules()
    }


def _switch_snapshot(current: _Snapshot, target: _Snapshot) -> None:
    for module, (cls, attributes) in target.items():
        module.__class__ = cls
        _, current_attributes = current[module]
        for name in current_attributes.keys() - attributes.keys():
            del vars(module)[name]
        for name, value in attributes.items():
            if name in _MUTATED_ATTRIBUTES or name not in current_attributes:
                vars(module)[name] = value


class FsdpWrapper(nn.Module):
    """Takes the position of DDP's wrapper, from its construction until `unshard`.

    Args:
        module (`TrainingModule`):
            Sharded in place. `can_shard` must accept it.
        autocast (`Callable`):
            Returns the mixed precision context of a forward pass.
    """

    def __init__(self, module: TrainingModule, autocast: Any) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__()
        self.module = module
        self._autocast = autocast
        self._unsharded_snapshot = _take_snapshot(module)
        self._full_parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        mesh = init_device_mesh(next(module.parameters()).device.type, (torch.distributed.get_world_size(),))
        frozen_parameters = {weight for weight in module.parameters() if not weight.requires_grad}
        self._units: list[Any] = [*module.get_layers(), module]
        for unit in self._units:
            fully_shard(unit, mesh=mesh, ignored_params=frozen_parameters)
        self._shards: dict[str, Any] = {name: module.get_parameter(name) for name in self._full_parameters}
        # Set while the module is unsharded.
        self._sharded_snapshot: _Snapshot | None = None
        self._free_full_parameters()

    def forward(self, *inputs: Any) -> Any:
        with self._autocast():
            return self.module(*inputs)

    def _free_full_parameters(self) -> None:
        for parameter in self._full_parameters.values():
            parameter.data = parameter.new_empty(0)

    def unshard(self, gather: bool = True) -> None:
        """Restore the original modules. Without `gather`, for when other processes have failed, weights become NaN."""
        if self._sharded_snapshot is not None:
            return
        if gather:
            for unit in self._units:
                unit.reshard()
        self._sharded_snapshot = _take_snapshot(self.module)
        _switch_snapshot(self._sharded_snapshot, self._unsharded_snapshot)
        for name, parameter in self._full_parameters.items():
            shard = self._shards[name].detach()
            parameter.data = shard.full_tensor() if gather else parameter.new_full(shard.shape, torch.nan)

    @contextmanager
    def gather_parameters(self) -> Iterator[None]:
        """Unshard the module temporarily, for reading. All processes must enter together."""
        self.unshard()
        yield
        assert self._sharded_snapshot
        _switch_snapshot(self._unsharded_snapshot, self._sharded_snapshot)
        self._sharded_snapshot = None
        self._free_full_parameters()


def gather_optimizer_state(optimizer: Any) -> dict[str, Any]:
    """Return the state dictionary of the equivalent unsharded optimizer, so that a run resumes on any hardware."""

    def gather_value(value: Any) -> Any:
        return value.full_tensor().cpu() if hasattr(value, "full_tensor") else value

    state_dict = optimizer.state_dict()
    state = {
        index: {key: gather_value(value) for key, value in parameter_state.items()}
        for index, parameter_state in state_dict["state"].items()
    }
    return state_dict | {"state": state}


def shard_optimizer_state(optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return this process's shard of a result of `gather_optimizer_state`."""
    from torch.distributed.tensor import distribute_tensor

    def shard_value(value: Any, parameter: Any) -> Any:
        if not (torch.is_tensor(value) and value.dim()):
            return value
        return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)

    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = {
        index: {key: shard_value(value, parameters[index]) for key, value in parameter_state.items()}
        for index, parameter_state in state_dict["state"].items()
    }
    return state_dict | {"state": state}
