@group(0) @binding(0) var<storage, read> source: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> result: array<vec4f>;

// Independent chains keep the pipeline full, and their seeds come from memory so that nothing folds.
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let x = source[id.x] + 0.5;
    {% for i in range(chains) %}
    var sum{{ i }} = source[id.x + {{ i + 1 }}u];
    {% endfor %}
    for (var k = 0u; k < {{ rounds }}u; k++) {
        {% for i in range(chains) %}
        sum{{ i }} = fma(sum{{ i }}, x, x);
        {% endfor %}
    }
    result[id.x] = x{% for i in range(chains) %} + sum{{ i }}{% endfor %};
}
