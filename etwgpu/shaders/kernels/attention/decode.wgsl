# set own = range((([depth, width] | max) + team - 1) // team)
# set each_key = range(keys_at_once)
    let batch = group / {{ size(rows) }};
    let row = group % {{ size(rows) }};
    let member = i32(thread_number % {{ team }}u);
    let key_group = i32(thread_number / {{ team }}u);
    let span = {{ key_range }}(batch, row);
# for c in own
    let q{{ c }} = select(vec4f(), {{ load_q }}(batch, row, min(member + {{ c * team }}, {{ depth - 1 }})), member + {{ c * team }} < {{ depth }});
    var total{{ c }}: vec4f;
# endfor
    // A finite start keeps the difference of two maxima from becoming NaN while every key so far is hidden.
    var row_max = -3.4028234e38f;
    var row_sum = 0.0f;

    for (var start = span.x; start < span.y; start += {{ teams * keys_at_once }}) {
        // All loads come first, so that they wait for memory together.
# for n in each_key
        let key{{ n }} = min(start + {{ n * teams }} + key_group, span.y - 1);
#   for c in own
        let k{{ n }}_{{ c }} = {{ load_k }}(batch, key{{ n }}, min(member + {{ c * team }}, {{ depth - 1 }}));
        let v{{ n }}_{{ c }} = {{ load_v }}(batch, key{{ n }}, min(member + {{ c * team }}, {{ width - 1 }}));
#   endfor
# endfor
        let dots = {{ team_add }}(thread, array({% for n in each_key %}{% for c in own %}{{ " + " if c }}dot(q{{ c }}, k{{ n }}_{{ c }}){% endfor %}, {% endfor %}));
        let before = row_max;
# for n in each_key
        let score{{ n }} = select({{ hidden }}, {{ biased }}(batch, row, key{{ n }}, dots[{{ n }}]), start + {{ n * teams }} + key_group < span.y);
        row_max = max(row_max, score{{ n }});
# endfor
        let rescale = exp(max(before - row_max, -200.0));
# for n in each_key
        let weight{{ n }} = exp(score{{ n }} - row_max);
# endfor
        row_sum = row_sum * rescale{% for n in each_key %} + weight{{ n }}{% endfor %};
# for c in own
        total{{ c }} = total{{ c }} * rescale{% for n in each_key %} + weight{{ n }} * v{{ n }}_{{ c }}{% endfor %};
# endfor
    }

    let share = exp(max(row_max - {{ column_max }}(thread, array(row_max))[0], -200.0));
# for c in own
    {{ shares }}[(key_group * {{ own | length }} + {{ c }}) * {{ team }} + member] = total{{ c }} * share;
# endfor
    let whole = {{ column_add }}(thread, array(row_sum * share))[0];
    {{ barrier() }}
    if (thread < {{ width }}) {
        var sum = vec4f();
        for (var other = 0; other < {{ teams }}; other++) {
            sum += {{ shares }}[other * {{ (own | length) * team }} + thread];
        }
        {{ finish }}(batch, row, thread, select(sum / whole, vec4f({{ empty_row_value }}), bitcast<u32>(whole) == 0u));
    }
