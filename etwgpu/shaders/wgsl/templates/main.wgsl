// One, which the compiler cannot know.
var<private> unit: u32;

@compute @workgroup_size({{ threads }})
fn main(
    @builtin(workgroup_id) cell: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread_number: u32,
) {
    unit = grid.z;
    let group = i32(cell.x + cell.y * grid.x);
    let thread = i32(thread_number);
    if (group >= {{ groups }}) { return; }
{{ body }}
}
