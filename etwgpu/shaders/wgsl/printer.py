"""Gives a routine's symbols their names, and writes its shader."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from etwgpu.shaders.wgsl import library, storage
from etwgpu.shaders.wgsl.routine import (
    SHADER_F16,
    SUBGROUP_MATRIX,
    SUBGROUPS,
    Accessor,
    Fault,
    LibraryFunction,
    OwnFunction,
    Parameter,
    Routine,
    Symbol,
    Text,
)
from etwgpu.shaders.wgsl.storage import Storage

_ENTRY_POINT = """\
// One, which the compiler cannot know.
var<private> unit: u32;

@compute @workgroup_size({threads})
fn main(
    @builtin(workgroup_id) cell: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread_number: u32,{parameters}
) {{
    unit = grid.z;{statements}
    let group = i32(cell.x + cell.y * grid.x);
    let thread = i32(thread_number);
{body}
}}"""


def print_shader(routine: Routine, storages: Sequence[Storage], fault_numbers: Mapping[Fault, int]) -> str:
    """WGSL that binds the segments of `storages`, then the status if it has faults, then any parameters."""
    names = _names(routine, fault_numbers)

    def printed(text: Text) -> str:
        return "".join([piece if isinstance(piece, str) else names[piece] for piece in text])

    return "\n".join(
        [
            *_directives(routine),
            *_bindings(routine, storages),
            *library.sources(routine.library_calls),
            *(f"var<workgroup> {names[a]}: array<{a.element}, {a.count}>;" for a in routine.arrays),
            *map(printed, routine.functions),
            _entry_point(routine, printed(routine.body)),
        ]
    )


def _entry_point(routine: Routine, body: str) -> str:
    if SUBGROUP_MATRIX not in routine.features:
        return _ENTRY_POINT.format(threads=routine.threads, parameters="", statements="", body=body)
    return "var<private> subgroup: u32;\n" + _ENTRY_POINT.format(
        threads=routine.threads,
        parameters="\n    @builtin(subgroup_id) subgroup_number: u32,",
        statements="\n    subgroup = subgroup_number;",
        body=body,
    )


def _names(routine: Routine, fault_numbers: Mapping[Fault, int]) -> dict[Symbol, str]:
    names: dict[Symbol, str] = {}
    for symbol in routine.symbols:
        if isinstance(symbol, Accessor):
            names[symbol] = storage.accessor_name(_storage_name(symbol.slot), symbol.kind, symbol.width)
        elif isinstance(symbol, Fault):
            names[symbol] = f"{fault_numbers[symbol]}u"
        elif isinstance(symbol, OwnFunction | LibraryFunction):
            names[symbol] = symbol.name
    for n, size in enumerate(routine.params):
        names[Parameter(size)] = f"sizes[{n // 4}].{'xyzw'[n % 4]}"
    namesakes = Counter(array.name for array in routine.arrays)
    for n, array in enumerate(routine.arrays):
        names[array] = array.name if namesakes[array.name] == 1 else f"{array.name}_{n}"
    return names


def _storage_name(slot: int) -> str:
    return f"t{slot}"


def _directives(routine: Routine) -> Iterator[str]:
    if SHADER_F16 in routine.features:
        yield "enable f16;"
    if SUBGROUPS in routine.features and (routine.target.browser or routine.target.dawn):
        yield "enable subgroups;"
    if SUBGROUP_MATRIX in routine.features:
        yield "enable chromium_experimental_subgroup_matrix;"
        # A matrix's place differs between subgroups, which the analysis cannot tell from between threads.
        yield "diagnostic(off, chromium.subgroup_matrix_uniformity);"


def _bindings(routine: Routine, storages: Sequence[Storage]) -> Iterator[str]:
    binding = 0
    for slot, (place, accessors) in enumerate(zip(storages, routine.accessors, strict=True)):
        accesses = {(accessor.kind, accessor.width) for accessor in accessors}
        yield storage.declare(
            _storage_name(slot), binding, place.segments, routine.target.segment_bytes, accesses
        )
        binding += place.segments
    if routine.faults:
        yield f"@group(0) @binding({binding}) var<storage, read_write> status: array<atomic<u32>>;"
        binding += 1
    if routine.params:
        vectors = -(-len(routine.params) // 4)
        yield f"@group(0) @binding({binding}) var<uniform> sizes: array<vec4i, {vectors}>;"
