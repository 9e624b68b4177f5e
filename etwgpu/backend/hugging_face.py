"""Lets a model of transformers be traced as it comes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree


@contextlib.contextmanager
def without_cache(model: Any) -> Iterator[None]:
    """By default a decoder also returns its cache, which is no result unless the user has registered it.

    A module around such a model may use the cache, and is left alone. `model` may be a bound method.
    """
    owner = getattr(model, "__self__", model)
    is_theirs = isinstance(owner, torch.nn.Module) and hasattr(owner, "config_class")
    is_result = any(getattr(kind, "__name__", "") == "DynamicCache" for kind in pytree.SUPPORTED_NODES)
    modules = owner.modules() if is_theirs and not is_result else ()
    configs: list[Any] = [vars(module).get("config") for module in modules]
    caching = [config for config in configs if getattr(config, "use_cache", None) is True]
    try:
        for config in caching:
            config.use_cache = False
        yield
    finally:
        for config in caching:
            config.use_cache = True
