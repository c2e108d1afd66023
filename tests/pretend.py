"""A pretend second device. Its tensors hold their numbers on the CPU, and fail wherever a GPU's would."""

import weakref
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from lesion.core.runs import runner

#: The one device that needs no driver.
DEVICE = torch.device("meta")
aten = torch.ops.aten
#: These take their indices from the CPU.
_INDEXING = (
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
)


def tensors_in(*values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def mapped(function, value):
    """torch's own tree_map would take half of these tests' time."""
    if type(value) in (list, tuple):
        return type(value)([mapped(function, part) for part in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def held(tensor):
    return tensor.held if isinstance(tensor, Remote) else tensor


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        made = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("a tensor of the pretend device was used outside it")


class Device(TorchDispatchMode):
    """`waits` counts the times that the CPU needs a result, and so would wait for a GPU."""

    waits = 0

    def __init__(self):
        super().__init__()
        #: The bytes that results on the device take now, and the most that they have taken.
        self.used = self.peak = 0
        #: The bytes that operators on the device have read and written.
        self.traffic = 0
        self._storages = set()

    def _freed(self, address, size):
        self._storages.discard(address)
        self.used -= size

    def _count(self, results, operands):
        old = {held(tensor).untyped_storage().data_ptr() for tensor in operands}
        for storage in (tensor.untyped_storage() for tensor in results):
            if (address := storage.data_ptr()) not in old and address not in self._storages:
                self._storages.add(address)
                self.used += storage.nbytes()
                weakref.finalize(storage, self._freed, address, storage.nbytes())
        self.peak = max(self.peak, self.used)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = list(tensors_in(args, *kwargs.values()))
        remote, asked = any(isinstance(x, Remote) for x in tensors), kwargs.get("device")
        if not remote and asked != DEVICE:
            return func(*args, **kwargs)
        operands = [args[0], args[2:3]] if func in _INDEXING else tensors
        strays = [x for x in tensors_in(operands) if not isinstance(x, Remote) and x.dim()]
        if remote and strays and func is not aten.copy_.default:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        if asked is not None:
            kwargs["device"] = torch.device("cpu")
        result = func(*mapped(held, args), **{name: mapped(held, value) for name, value in kwargs.items()})
        leaves = asked not in (None, DEVICE) or (
            func is aten.copy_.default and not isinstance(args[0], Remote)
        )
        if leaves or func in (aten._local_scalar_dense.default, aten.nonzero.default):
            self.waits += 1
        if leaves:
            return result
        self._count(tensors_in(result), tensors)
        self.traffic += 0 if func.is_view else sum(x.nbytes for x in tensors_in(args, result))
        wrapped = mapped(Remote, result)
        return return_and_correct_aliasing(func, args, kwargs, wrapped) if remote else wrapped


class _Literals(TorchFunctionMode):
    """What torch does to data before any operator is called."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if func is torch.Tensor.tolist and isinstance(args[0], Remote):
            return args[0].cpu().tolist()
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], Remote):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(
                torch.tensor(list(x), dtype=torch.long) if isinstance(x, list | range) else x for x in parts
            )
            values = [
                torch.tensor(x, dtype=args[0].dtype) if isinstance(x, int | float) else x for x in args[2:]
            ]
            args = (args[0], index, *values)
        return func(*args, **kwargs)


@contextmanager
def second_device():
    autocast, enabled = torch.autocast, torch.is_autocast_enabled
    with (
        patch.object(torch, "autocast", lambda device_type, **options: autocast("cpu", **options)),
        patch.object(torch, "is_autocast_enabled", lambda *_: enabled("cpu")),
        _Literals(),
        Device() as device,
    ):
        yield device


def moved(net):
    for module in net.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                module._parameters[name] = torch.nn.Parameter(Remote(parameter.data), requires_grad=False)
        module._buffers.update({name: Remote(x) for name, x in module._buffers.items() if x is not None})
    return net


@contextmanager
def faulty(model, routine, spoil):
    """Within this, `spoil` changes in place the arrays that one routine computes with one model."""
    compute = runner.compute

    def spoilt(used, called, arguments):
        arrays, worker = compute(used, called, arguments)
        if used is model and called.__name__ == routine:
            spoil(arrays)
        return arrays, worker

    with patch.object(runner, "compute", spoilt):
        yield


def flip_the_ten_strongest_heads(arrays):
    strongest = np.abs(arrays["change"]).mean(axis=0).argsort()[-10:]
    arrays["change"][:, strongest] *= -1


def give_nan(arrays):
    arrays["change"][...] = np.nan


def give_one_nan(arrays):
    arrays["change"][0, 0] = np.nan
