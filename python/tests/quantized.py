"""checkpoint2.backup names this module and its class."""

import torch


class Quantized(torch.Tensor):
    """A wrapper subclass, as quantized optimizers keep their state in."""

    def __new__(cls, codes, scale):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        tensor.codes, tensor.scale = codes, scale
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        aten, first = torch.ops.aten, args[0]
        if func in (aten.detach.default, aten.alias.default, aten.clone.default):
            return cls(func(first.codes), func(first.scale))
        if func is aten.copy_.default and isinstance(first, cls):
            source = args[1] if isinstance(args[1], cls) else cls((args[1] / first.scale).round(), first.scale)
            first.codes.copy_(source.codes)
            first.scale.copy_(source.scale)
            return first
        return func(*(one.codes * one.scale if isinstance(one, cls) else one for one in args), **(kwargs or {}))
