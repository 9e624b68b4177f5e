# set threads = block.tall * block.wide
# set span = 4 * block.wide
# set pitch = ([depth, width] | max) + 1
# set own_quads = (width + block.wide - 1) // block.wide
# set each_row = range(block.rows)
    let batch = group / {{ size(down) }};
    let first = group % {{ size(down) }} * {{ block.queries }};
    let x = i32(thread_number % {{ block.wide }}u);
    let y = i32(thread_number / {{ block.wide }}u);
    var span = {{ key_range }}(batch, min(first + {{ block.queries }}, {{ size(rows) }}) - 1);
# if ranges_differ
    for (var row = first; row < min(first + {{ block.queries }}, {{ size(rows) }}); row++) {
        let own = {{ key_range }}(batch, row);
        span = vec2i(min(span.x, own.x), max(span.y, own.y));
    }
# endif
    let stop = span.y;

// Rows past the edge repeat the last one. Their scores are hidden, or their results dropped.
# macro stage(array, load, start, count, quads, pitch, last)
#   if unroll and count * quads % threads == 0
#     for n in range(0, count * quads, threads)
        {
            let slot = thread_number + {{ n }}u;
{{ copy(array, load, start, quads, pitch, last) }}
        }
#     endfor
#   else
        for (var slot = thread_number; slot < {{ count * quads }}u; slot += {{ threads }}u) {
{{ copy(array, load, start, quads, pitch, last) }}
        }
#   endif
# endmacro
# macro copy(array, load, start, quads, pitch, last)
            let line = i32(slot / {{ quads }}u);
            let quad = i32(slot % {{ quads }}u);
            {{ array }}[line * {{ pitch }} + quad] = {{ load }}(batch, min({{ start }} + line, {{ size(last) }}), quad);
# endmacro

{{ stage(queries, load_q, "first", block.queries, depth, depth + 1, rows - 1) }}
# for r in each_row
    let row{{ r }} = min(first + y + {{ r * block.tall }}, {{ size(rows - 1) }});
    // A finite start keeps the difference of two maxima from becoming NaN while every key so far is hidden.
    var row_max{{ r }} = -3.4028234e38f;
    var row_sum{{ r }} = 0.0f;
#   for c in range(own_quads)
    var total{{ r }}_{{ c }}: vec4f;
#   endfor
# endfor

    for (var start = span.x; start < stop; start += {{ span }}) {
        {{ barrier() }}
{{ stage(tile, load_k, "start", span, depth, pitch, keys - 1) }}
        {{ barrier() }}
# for r in each_row
        var score{{ r }} = vec4f();
# endfor
        for (var quad = 0; quad < {{ depth }}; quad++) {
            let k = transpose(mat4x4f({% for n in range(4) %}{{ tile }}[(x + {{ n * block.wide }}) * {{ pitch }} + quad], {% endfor %}));
# for r in each_row
            let q{{ r }} = {{ queries }}[(y + {{ r * block.tall }}) * {{ depth + 1 }} + quad];
#   for n in range(4)
            score{{ r }} = fma(vec4f(q{{ r }}[{{ n }}]), k[{{ n }}], score{{ r }});
#   endfor
# endfor
        }
# for n in range(4)
        let key{{ n }} = start + x + {{ n * block.wide }};
#   for r in each_row
        score{{ r }}[{{ n }}] = select(
            {{ hidden }}, {{ biased }}(batch, row{{ r }}, min(key{{ n }}, {{ size(keys - 1) }}), score{{ r }}[{{ n }}]), key{{ n }} < stop);
#   endfor
# endfor
        let new_max = {{ team_max }}(thread, array({% for r in each_row %}
            max(max(max(score{{ r }}.x, score{{ r }}.y), max(score{{ r }}.z, score{{ r }}.w)), row_max{{ r }}),{% endfor %}));
# for r in each_row
        let rescale{{ r }} = exp(max(row_max{{ r }} - new_max[{{ r }}], -200.0));
        let weight{{ r }} = exp(score{{ r }} - new_max[{{ r }}]);
        row_max{{ r }} = new_max[{{ r }}];
        row_sum{{ r }} = row_sum{{ r }} * rescale{{ r }} + dot(weight{{ r }}, vec4f(1.0));
        {{ weights }}[(y + {{ r * block.tall }}) * {{ block.wide + 1 }} + x] = weight{{ r }};
#   for c in range(own_quads)
        total{{ r }}_{{ c }} *= rescale{{ r }};
#   endfor
# endfor
        {{ barrier() }}
{{ stage(tile, load_v, "start", span, width, pitch, keys - 1) }}
        {{ barrier() }}
        for (var source = 0; source < {{ block.wide }}; source++) {
# for r in each_row
            let w{{ r }} = {{ weights }}[(y + {{ r * block.tall }}) * {{ block.wide + 1 }} + source];
# endfor
# for c in range(own_quads)
#   for n in range(4)
            let v{{ c }}_{{ n }} = {{ tile }}[(source + {{ n * block.wide }}) * {{ pitch }} + min(x + {{ c * block.wide }}, {{ width - 1 }})];
#     for r in each_row
            total{{ r }}_{{ c }} = fma(vec4f(w{{ r }}[{{ n }}]), v{{ c }}_{{ n }}, total{{ r }}_{{ c }});
#     endfor
#   endfor
# endfor
        }
    }

    let sums = {{ team_add }}(thread, array({% for r in each_row %}row_sum{{ r }}, {% endfor %}));
# for r in each_row
    let unseen{{ r }} = bitcast<u32>(sums[{{ r }}]) == 0u;
#   for c in range(own_quads)
    if (first + y + {{ r * block.tall }} < {{ size(rows) }} && x + {{ c * block.wide }} < {{ width }}) {
        {{ finish }}(batch, row{{ r }}, x + {{ c * block.wide }}, select(total{{ r }}_{{ c }} / sums[{{ r }}], vec4f({{ empty_row_value }}), unseen{{ r }}));
    }
#   endfor
# endfor
