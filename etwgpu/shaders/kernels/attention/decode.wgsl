# set own = range(own_quads)
# set each_key = range(keys_at_once)
# set each_head = range(heads)
    let split = group % {{ size(splits) }};
    let row = group / {{ size(splits) }} % {{ size(few_rows) }};
    let batch = group / {{ size(splits * few_rows) }} * {{ heads }};
    let member = i32(thread_number % {{ team }}u);
    let key_group = i32(thread_number / {{ team }}u);
    let visible = {{ key_range }}(batch, row);
    let piece = (visible.y - visible.x + {{ size(splits - 1) }}) / {{ size(splits) }};
    let first = visible.x + split * piece;
    let stop = min(first + piece, visible.y);
# for h in each_head
#   for c in own
    let q{{ h }}_{{ c }} = select(vec4f(), {{ load_q }}(batch + {{ h }}, row, min(member * {{ own_quads }} + {{ c }}, {{ depth - 1 }})), member * {{ own_quads }} + {{ c }} < {{ depth }});
    var total{{ h }}_{{ c }}: vec4f;
#   endfor
    // A finite start keeps the difference of two maxima from becoming NaN while every key so far is hidden.
    var row_max{{ h }} = -3.4028234e38f;
    var row_sum{{ h }} = 0.0f;
# endfor

    for (var start = first; start < stop; start += {{ teams * keys_at_once }}) {
        // All loads come first, so that they wait for memory together.
# for n in each_key
        let key{{ n }} = min(start + {{ n * teams }} + key_group, stop - 1);
        let k{{ n }} = {{ key_part }}(batch, key{{ n }}, member);
        let v{{ n }} = {{ value_part }}(batch, key{{ n }}, member);
# endfor
# for h in each_head
        {
            let dots = {{ team_add }}(thread, array({% for n in each_key %}{% for c in own %}{{ " + " if c }}dot(q{{ h }}_{{ c }}, k{{ n }}[{{ c }}]){% endfor %}, {% endfor %}));
            let before = row_max{{ h }};
#   for n in each_key
            let score{{ n }} = select({{ hidden }}, {{ biased }}(batch + {{ h }}, row, key{{ n }}, dots[{{ n }}]), start + {{ n * teams }} + key_group < stop);
            row_max{{ h }} = max(row_max{{ h }}, score{{ n }});
#   endfor
            let rescale = exp(max(before - row_max{{ h }}, -200.0));
#   for n in each_key
            let weight{{ n }} = exp(score{{ n }} - row_max{{ h }});
#   endfor
            row_sum{{ h }} = row_sum{{ h }} * rescale{% for n in each_key %} + weight{{ n }}{% endfor %};
#   for c in own
            total{{ h }}_{{ c }} = total{{ h }}_{{ c }} * rescale{% for n in each_key %} + weight{{ n }} * v{{ n }}[{{ c }}]{% endfor %};
#   endfor
        }
# endfor
    }

    // The teams of a subgroup make one share of each head: its totals, and then its maximum and its sum.
# set stride = own_quads * team + 1
# for h in each_head
    {
        let row_max = {{ subgroup_max }}(thread, array(row_max{{ h }}))[0];
        let rescale = exp(max(row_max{{ h }} - row_max, -200.0));
        let sums = {{ subgroup_add }}(thread, array({% for c in own %}{% for lane in "xyzw" %}total{{ h }}_{{ c }}.{{ lane }} * rescale, {% endfor %}{% endfor %}row_sum{{ h }} * rescale));
        if (key_group % {{ teams // share_count }} == 0) {
            let share = ({{ h * share_count }} + key_group / {{ teams // share_count }}) * {{ stride }};
#   for c in own
            {{ shares }}[share + member * {{ own_quads }} + {{ c }}] = vec4f({% for lane in range(4) %}sums[{{ 4 * c + lane }}], {% endfor %});
#   endfor
            if (member == 0) { {{ shares }}[share + {{ stride - 1 }}] = vec4f(row_max, sums[{{ 4 * own_quads }}], 0.0, 0.0); }
        }
    }
# endfor
    {{ barrier() }}
    for (var task = thread; task < {{ heads * width }}; task += {{ teams * team }}) {
        let head = task / {{ width }};
        let quad = task % {{ width }};
        var row_max = -3.4028234e38f;
        for (var n = 0; n < {{ share_count }}; n++) {
            row_max = max(row_max, {{ shares }}[(head * {{ share_count }} + n) * {{ stride }} + {{ stride - 1 }}].x);
        }
        var total = vec4f();
        var row_sum = 0.0f;
        for (var n = 0; n < {{ share_count }}; n++) {
            let share = (head * {{ share_count }} + n) * {{ stride }};
            let statistics = {{ shares }}[share + {{ stride - 1 }}];
            let rescale = exp(max(statistics.x - row_max, -200.0));
            total += {{ shares }}[share + quad] * rescale;
            row_sum += statistics.y * rescale;
        }
# if store_partial
        if ({{ size(splits) }} > 1) {
            {{ store_partial }}(batch + head, row, split, quad, total, row_max, row_sum);
            continue;
        }
# endif
        {{ finish }}(batch + head, row, quad, select(total / row_sum, vec4f({{ empty_row_value }}), bitcast<u32>(row_sum) == 0u));
    }
