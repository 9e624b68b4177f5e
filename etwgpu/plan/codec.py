"""A Plan as JSON, in which every size is the number of a row of one table."""

from typing import Any

from etwgpu.ir.dtype import DType
from etwgpu.ir.size_table import SizeTable, rebuild
from etwgpu.ir.sym import Sym
from etwgpu.plan.plan import Buffer, Check, Dispatch, Plan, Port, Readback, Shader

Json = dict[str, Any]


def to_json(plan: Plan) -> Json:
    table = SizeTable()
    row = table.add

    def step(s: Dispatch | Readback) -> Json:
        if isinstance(s, Readback):
            return dict(vars(s))
        sizes = {"groups": row(s.groups), "flops": row(s.flops), "traffic": row(s.traffic)}
        return vars(s) | sizes | {"params": list(map(row, s.params))}

    def port(p: Any) -> Json:
        if isinstance(p, Port):
            return {
                "dtype": p.dtype.name,
                "shape": list(map(row, p.shape)),
                "buffers": p.buffers,
                "optional": p.optional,
            }
        return {"size": row(p)} if isinstance(p, Sym) or type(p) is int else {"value": p}

    def check(c: Check) -> Json:
        return {"condition": row(c.condition), "message": c.message, "values": list(map(row, c.values))}

    return {
        "page_bytes": plan.segment_bytes,
        "buffers": [vars(buffer) | {"nbytes": row(buffer.nbytes)} for buffer in plan.buffers],
        "shaders": [dict(vars(shader)) for shader in plan.shaders],
        "setup": list(map(step, plan.setup)),
        "steps": list(map(step, plan.steps)),
        "undo": [list(map(step, stage)) for stage in plan.undo],
        "inputs": list(map(port, plan.inputs)),
        "outputs": list(map(port, plan.outputs)),
        "checks": list(map(check, plan.checks)),
        "guards": list(map(row, plan.guards)),
        "faults": list(map(check, plan.faults)),
        "problems": plan.problems,
        "copied_states": plan.copied_states,
        "rows": table.rows,
    }


def from_json(data: Json) -> Plan:
    size = rebuild(data["rows"]).__getitem__

    def step(s: Json) -> Any:
        if "symbol" in s:
            return Readback(**s)
        sizes = {name: size(s[name]) for name in ("groups", "flops", "traffic")}
        lists = {"params": tuple(map(size, s["params"])), "buffers": tuple(s["buffers"])}
        fields: Json = s | sizes | lists | {"nodes": tuple(s["nodes"])}
        return Dispatch(**fields)

    def port(p: Json) -> Any:
        if "dtype" in p:
            return Port(
                DType[p["dtype"]], tuple(map(size, p["shape"])), tuple(p["buffers"]), tuple(p["optional"])
            )
        return size(p["size"]) if "size" in p else p["value"]

    def shader(s: Json) -> Shader:
        features, extensions = tuple(s.get("features", ())), tuple(s.get("extensions", ()))
        return Shader(
            s["source"], tuple(s["writes"]), s["trusted"], features, extensions, s.get("user_op", "")
        )

    def check(c: Json) -> Check:
        return Check(size(c["condition"]), c["message"], tuple(map(size, c["values"])))

    return Plan(
        segment_bytes=data["page_bytes"],
        buffers=[Buffer(**b | {"nbytes": size(b["nbytes"])}) for b in data["buffers"]],
        shaders=list(map(shader, data["shaders"])),
        setup=list(map(step, data["setup"])),
        steps=list(map(step, data["steps"])),
        undo=[list(map(step, stage)) for stage in data["undo"]],
        inputs=list(map(port, data["inputs"])),
        outputs=list(map(port, data["outputs"])),
        checks=list(map(check, data["checks"])),
        guards=list(map(size, data["guards"])),
        faults=list(map(check, data["faults"])),
        problems=data["problems"],
        copied_states=data["copied_states"],
    )
