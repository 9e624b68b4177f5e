"""Makes the many small exports of a test process cheaper, without changing what they give."""

import functools
import gc
import logging
import sys
import typing


def quicken_exports():
    _quicken_torch()
    # The Vulkan exporter means to cache the patterns that it matches, but traces them twice for each file.
    if registry := sys.modules.get("executorch.backends.vulkan.patterns.pattern_registry"):
        for entry in registry.fusable_patterns.values():
            if entry.get_graphs_fn is not None and not hasattr(entry.get_graphs_fn, "cache_info"):
                entry.get_graphs_fn = functools.cache(entry.get_graphs_fn)


@functools.cache
def _quicken_torch():
    from torch import _ops
    from torch._export import utils

    import etwgpu.exporter  # noqa: F401

    # torch searches through all its ops at each export, which triples the time.
    for name in ("_materialize_cpp_cia_ops", "_is_preservable_cia_op"):
        if hasattr(utils, name):
            setattr(utils, name, functools.cache(getattr(utils, name)))
    # Each decomposition evaluates this annotation thousands of times, and only typing's has a cache.
    _ops.Callable = typing.Callable
    # pytest listens to each logger that does not propagate, and then torch writes a trace of every op.
    trace = logging.getLogger("torch.__trace")
    trace.propagate = True
    trace.handlers.clear()
    # Each full collection would walk the million objects that these imports made.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
