"""Gathers the shaders that graphs would get on Metal and on D3D12."""

from etwgpu import planner
from etwgpu.runtime import plan_cache
from tests.foreign.compilers import APPLE, WINDOWS, compile_for_d3d12, compile_for_metal


class ForeignShaders:
    def __init__(self):
        # By its source, the name of each shader.
        self.names = {APPLE: {}, WINDOWS: {}}

    def add(self, name, graph, data, options):
        for target, names in self.names.items():
            for shader in planner.plan(graph, data, target, options).shaders:
                names.setdefault(shader.source, f"{name}, shader {len(names)}")

    def watch(self, monkeypatch, name):
        """Adds each graph that is planned for wgpu. The tests plan it for Dawn too."""
        make_plan = plan_cache.make_plan

        def also_for_others(graph, data, target, options, ready):
            plan = make_plan(graph, data, target, options, ready)
            if not target.dawn:
                self.add(name, graph, data, options)
            return plan

        monkeypatch.setattr(plan_cache, "make_plan", also_for_others)

    def compile(self):
        compile_for_metal({name: source for source, name in self.names[APPLE].items()})
        compile_for_d3d12({name: source for source, name in self.names[WINDOWS].items()})
