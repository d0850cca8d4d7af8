"""A mock GPU: a torch device that computes on the CPU, but enforces CUDA's rules on tensor placement.

It detects a tensor that was not moved to the device, or not moved back. It does not test NCCL, cuDNN, pinned memory,
or CUDA's precision and random numbers. `install_device` changes torch irreversibly, so it needs its own process.
"""

import copy
from functools import partial

import mmengine.device.utils
import torch
from torch.utils import backend_registration

DEVICE_NAME = "mockgpu"
IS_SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
TRANSFER_OPERATIONS = ("copy_", "_to_copy")
INDEXING_OPERATIONS = ("index", "index_put", "index_put_", "_index_put_impl_")
# torch builds its other factories, such as `zeros`, from these.
FACTORY_OPERATIONS = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "linspace")
FACTORY_OPERATIONS += ("eye", "eye.m")

_libraries = []  # torch unregisters a kernel when its library is garbage collected.


class DeviceTensor(torch.Tensor):
    """A wrapper that reports the mock device, and keeps its values in `cpu_tensor`."""

    cpu_tensor: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset(), dtype=values.dtype)
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=f"{DEVICE_NAME}:0", **layout)
        tensor.cpu_tensor = values
        return tensor

    def __repr__(self):
        return f"{self.cpu_tensor} on {self.device}"

    def __format__(self, spec):
        return format(self.cpu_tensor, spec)

    def tolist(self):
        return self.cpu_tensor.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.cpu_tensor.numpy().copy()

    def __deepcopy__(self, memo):
        clone = DeviceTensor(self.cpu_tensor.clone()).requires_grad_(self.requires_grad)
        vars(clone).update(
            {name: copy.deepcopy(value, memo) for name, value in vars(self).items() if name != "cpu_tensor"}
        )
        return clone

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        check_placement(operation, args, kwargs or {})
        return run_on_cpu(operation, *args, **kwargs or {})


def check_placement(operation, args, kwargs):
    """Raise where CUDA would, for an operation with at least one tensor on the device."""
    name = operation.overloadpacket.__name__
    if name in TRANSFER_OPERATIONS:
        return
    if name in INDEXING_OPERATIONS and isinstance(args[0], DeviceTensor):  # The indices may be on the CPU.
        args = (args[0], *args[2:])
    for argument in flatten_arguments(args, kwargs):
        if isinstance(argument, torch.Generator):
            raise RuntimeError(f"{operation}: expected a generator on {DEVICE_NAME}, but found one on the CPU")
        if isinstance(argument, torch.Tensor) and not isinstance(argument, DeviceTensor):
            is_written = name.endswith("_") and argument is args[0]
            if argument.ndim > 0 or is_written:  # A scalar tensor on the CPU may be read.
                raise RuntimeError(f"{operation}: expected all tensors to be on the same device, but one is on the CPU")


def unwrap_tensor(argument):
    return argument.cpu_tensor if isinstance(argument, DeviceTensor) else argument


def flatten_arguments(args, kwargs):
    """Yield each argument, and each item of a list argument. This runs for every operation, and pytree is slow."""
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, list | tuple):
            yield from argument
        else:
            yield argument


def map_tensors(function, value):
    """Apply `function` to a tensor, or to each tensor in nested lists and tuples."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, item) for item in value])
    return value


def run_on_cpu(operation, *args, **kwargs):
    """Run `operation` on the CPU, and wrap its results for the device unless it is a transfer to the CPU."""
    target = kwargs.get("device")
    if target is not None:
        kwargs["device"] = torch.device("cpu")
    inputs_by_id = {}

    def unwrap_input(tensor):
        cpu_tensor = unwrap_tensor(tensor)
        inputs_by_id[id(cpu_tensor)] = tensor
        return cpu_tensor

    def wrap_result(result):
        if id(result) not in inputs_by_id:
            return DeviceTensor(result)
        tensor = inputs_by_id[id(result)]  # It was changed in place, perhaps in its shape too.
        if (tensor.shape, tensor.stride()) != (result.shape, result.stride()):
            copy_shape(tensor, result)
        return tensor

    cpu_kwargs = {name: map_tensors(unwrap_input, value) for name, value in kwargs.items()}
    results = operation(*map_tensors(unwrap_input, args), **cpu_kwargs)
    return results if target is not None and target.type == "cpu" else map_tensors(wrap_result, results)


def copy_shape(tensor, reference):
    """Set only the shape metadata of `tensor`, as the kernels of the `meta` device do."""
    with torch.utils._mode_utils.no_dispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        tensor.as_strided_(reference.shape, reference.stride(), reference.storage_offset())


def copy_tensor(source, target, non_blocking=False):
    """Implement `_copy_from`, which `torch.tensor(..., device=...)` calls without `__torch_dispatch__`."""
    unwrap_tensor(target).copy_(unwrap_tensor(source))
    return target


def install_device():
    """Add the device to torch, and make it the one that mmengine chooses."""
    backend_registration._setup_privateuseone_for_python_backend(DEVICE_NAME)
    getattr(torch, DEVICE_NAME).get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    library = torch.library.Library("aten", "IMPL")
    for factory in FACTORY_OPERATIONS:
        name, _, overload = factory.partition(".")
        library.impl(factory, partial(run_on_cpu, getattr(getattr(aten, name), overload or "default")), "PrivateUse1")
    library.impl("_copy_from", copy_tensor, "PrivateUse1")
    library.impl("_local_scalar_dense", lambda tensor: tensor.cpu_tensor.item(), "PrivateUse1")
    _libraries.append(library)
    mmengine.device.utils.DEVICE = DEVICE_NAME
