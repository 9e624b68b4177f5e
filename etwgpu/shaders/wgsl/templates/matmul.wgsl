# set wide, tall = tile.n // tile.tn, tile.m // tile.tm
# set quads, lanes = tile.k // 4, [wide, tile.lanes] | min
    let first_b = group % {{ size(across) }} * {{ tile.n }};
    let first_a = group / {{ size(across) }} % {{ size(down) }} * {{ tile.m }};
    let part = group / {{ size(across * down) }} % {{ tile.parts }};
    let batch = group / {{ size(across * down * tile.parts) }};
    let start = part * {{ size(share) }};
    let stop = min(start + {{ size(share) }}, {{ size(steps) }});

    // Neighbouring threads form a compact block of results, so that they share their operands.
    let x = i32(thread_number % {{ lanes }}u + thread_number / {{ lanes * tall }}u % {{ wide // lanes }}u * {{ lanes }}u);
    let y = i32(thread_number / {{ lanes }}u % {{ tall }}u);
    let slice = i32(thread_number / {{ wide * tall }}u);
# for i in range(tile.tm)
#   for j in range(tile.tn // 4)
    var total{{ i }}_{{ j }}: {{ vector }};
#     for n in range(4 if terms == "f16" else 0)
    var pair{{ i }}_{{ 4 * j + n }}: vec2<f16>;
#     endfor
#   endfor
# endfor

    // The stage holds blocks of four rows by four terms, as four vectors that lie as in memory, unless
    // the tile turns them. Rows past the edge repeat the last one, and their results are dropped.
# for name, side, deep, extent, base in operands
#   for n in range(0, side * quads, tile.threads)
#     set id, per = name ~ n, quads if deep else side // 4
    let slot_{{ id }} = (thread_number + {{ n }}u) % {{ side * quads }}u;
#     if deep and tile.turns
#       set nth = n // tile.threads
    let term_{{ id }} = i32(thread_number % {{ per }}u);
    let block_{{ id }} = i32(thread_number / {{ per }}u) + {{ nth // 4 * tile.threads // per }};
    let line_{{ id }} = min(first_{{ name }} + block_{{ id }} * 4 + {{ nth % 4 }}, {{ size(extent - 1) }});
    let home_{{ id }} = {{ base + nth % 4 * (side // 4 + 1) }} + term_{{ id }} * {{ tile.pitch(side) }} + block_{{ id }};
#     elif deep
    let term_{{ id }} = i32((thread_number + {{ n % per }}u) % {{ per }}u);
    let line_{{ id }} = min(first_{{ name }} + i32(slot_{{ id }} / {{ per }}u), {{ size(extent - 1) }});
    let home_{{ id }} = {{ base }} + term_{{ id }} * {{ tile.pitch(side) }}
        + i32(slot_{{ id }} / {{ per }}u % 4u * {{ side // 4 + 1 }}u + slot_{{ id }} / {{ per * 4 }}u);
#     else
    let term_{{ id }} = i32(slot_{{ id }} / {{ per }}u);
    let line_{{ id }} = min(first_{{ name }} / 4 + i32(slot_{{ id }} % {{ per }}u), {{ size((extent - 1) // 4) }});
    let home_{{ id }} = {{ base }} + term_{{ id }} / 4 * {{ tile.pitch(side) }}
        + term_{{ id }} % 4 * {{ side // 4 + 1 }} + i32(slot_{{ id }} % {{ per }}u);
#     endif
    var next_{{ id }}: {{ held[name] }};
#   endfor
# endfor

# macro fetch(step)
#   for name, side, deep, extent, base in operands
#     for n in range(0, side * quads, tile.threads)
        next_{{ name ~ n }} = load_{{ name }}(batch, line_{{ name ~ n }}, {{ step }}, term_{{ name ~ n }});
#     endfor
#   endfor
# endmacro

{% macro term(name, deep, line, k) %}{% set word = name ~ "%d[%d]" % ((line, k) if deep and not tile.turns else (line - line % 4 + k, line % 4)) %}{{ "vec2<f16>(unpack2x16float(%s))" % word if terms == "f16" else word }}{% endmacro %}

# set multiply
#   for name, side, deep, extent, base in operands
#     set blocks, threads, own = (tile.tm // 4, tall, "y") if name == "a" else (tile.tn // 4, wide, "x")
            let from_{{ name }} = {{ base }} + (quad + slice) * {{ tile.pitch(side) }} + {{ own }};
#     for n in range(4 * blocks)
            let {{ name ~ n }} = bitcast<{{ "vec4u" if terms in ("f16", "i8") else vector }}>(stage[from_{{ name }} + {{ n % 4 * (side // 4 + 1) + n // 4 * threads }}]);
#     endfor
#   endfor
#   for k in range(4)
#     for j in range(tile.tn if terms in ("f16", "i8") else 0)
            let column{{ j }}_{{ k }} = {{ term("b", deep_b, j, k) }};
#     else
#       for j in range(0, tile.tn, 4)
            let columns{{ j }}_{{ k }} = {{ vector }}({% for n in range(4) %}{{ term("b", deep_b, j + n, k) }}, {% endfor %});
#       endfor
#     endfor
#   endfor
#   for k in range(4)
#     for i in range(tile.tm)
#       set a = "row%d_%d" % (i, k)
            let {{ a }} = {{ term("a", deep_a, i, k) }};
#       for j in range(0, tile.tn, 1 if terms == "f16" else 4)
#         set total = "total%d_%d" % (i, j // 4)
#         if terms == "f32"
            {{ total }} = fma(vec4f({{ a }}), columns{{ j }}_{{ k }}, {{ total }});
#         elif terms == "f16"
            pair{{ i }}_{{ j }} = fma({{ a }}, column{{ j }}_{{ k }}, pair{{ i }}_{{ j }});
#         elif terms == "i8"
            {{ total }} += vec4i({% for n in range(4) %}dot4I8Packed({{ a }}, column{{ j + n }}_{{ k }}), {% endfor %});
#         else
            {{ total }} += {{ a }} * columns{{ j }}_{{ k }};
#         endif
#       endfor
#     endfor
#   endfor
# endset

# macro deliver(row, column, value)
#   if width == 4
    if ({{ row }} < {{ size(rows) }} && {{ column }} < {{ size(columns) }}) {
        finish(part, batch, {{ row }}, ({{ column }}) >> 2u, {{ value }});
    }
#   else
    for (var n = 0; n < 4 && {{ row }} < {{ size(rows) }} && {{ column }} + n < {{ size(columns) }}; n++) {
        let four = {{ value }};
        finish(part, batch, {{ row }}, {{ column }} + n, four[n]);
    }
#   endif
# endmacro

# if always
    // Outside any branch, this lets the loop reuse its divisions of a row's number.
{{ fetch("min(start, %s)" % size(steps - 1)) }}
# else
    if (start < stop) {
{{ fetch("start") }}
    }
# endif
# if terms == "f16"
#   set run = [tile.terms * tile.slices // tile.k, 1] | max
    // A float16 sum loses digits as it grows, so it moves to float32 after each run of steps.
    for (var first = start; first < stop; first += {{ run }}) {
    for (var step = first; step < min(first + {{ run }}, stop); step++) {
# else
    for (var step = start; step < stop; step++) {
# endif
# for name, side, deep, extent, base in operands
#   for n in range(0, side * quads, tile.threads)
        let now_{{ name ~ n }} = unpack_{{ name }}(batch, line_{{ name ~ n }}, step, term_{{ name ~ n }}, next_{{ name ~ n }});
#   endfor
#   for n in range(0, side * quads, tile.threads)
#     if deep and tile.turns
#       set first = n - n % (4 * tile.threads)
        stage[home_{{ name ~ n }}] = vec4u({% for row in range(4) %}now_{{ name ~ (first + row * tile.threads) }}[{{ (n - first) // tile.threads }}], {% endfor %});
#     elif n + tile.threads > side * quads
        if (thread < {{ side * quads - n }}) { stage[home_{{ name ~ n }}] = now_{{ name ~ n }}; }
#     else
        stage[home_{{ name ~ n }}] = now_{{ name ~ n }};
#     endif
#   endfor
# endfor
        workgroupBarrier();
        // The next step's loads are under way while this one multiplies. In float16, loading the last
        // step twice is faster than a branch.
# if terms == "f16"
{{ fetch("min(step + 1, stop - 1)") }}
# else
        if (step + 1 < stop) {
{{ fetch("step + 1") }}
        }
# endif
# if tile.unroll
#   for quad in range(0, quads, tile.slices)
        {
            let quad = {{ quad }};
{{ multiply }}
        }
#   endfor
# else
        for (var quad = 0; quad < {{ quads }}; quad += {{ tile.slices }}) {
{{ multiply }}
        }
# endif
        workgroupBarrier();
    }
# if terms == "f16"
#   for i in range(tile.tm)
#     for j in range(tile.tn)
        total{{ i }}_{{ j // 4 }}.{{ "xyzw"[j % 4] }} += f32(pair{{ i }}_{{ j }}.x + pair{{ i }}_{{ j }}.y);
        pair{{ i }}_{{ j }} = vec2<f16>();
#     endfor
#   endfor
    }
# endif

# if tile.slices == 1
#   for i in range(tile.tm)
#     for j in range(tile.tn // 4)
{{ deliver("first_a + y * 4 + %d" % (i // 4 * tall * 4 + i % 4), "first_b + x * 4 + %d" % (j * wide * 4), "total%d_%d" % (i, j)) }}
#     endfor
#   endfor
# else
#   set area = tile.m * tile.n // 4
    workgroupBarrier();
#   for i in range(tile.tm)
#     for j in range(tile.tn // 4)
    stage[slice * {{ area }} + y * {{ tile.n }} + x + {{ (i // 4 * tall * 4 + i % 4) * tile.n // 4 + j * wide }}] = bitcast<vec4u>(total{{ i }}_{{ j }});
#     endfor
#   endfor
    workgroupBarrier();
    for (var at = thread; at < {{ area }}; at += {{ tile.threads }}) {
        let total = {% for n in range(tile.slices) %}{{ " + " if n }}bitcast<{{ vector }}>(stage[at + {{ n * area }}]){% endfor %};
{{ deliver("first_a + at / %d" % (tile.n // 4), "first_b + at %% %d * 4" % (tile.n // 4), "total") }}
    }
# endif
