# set teams = threads // team
# set own, each_key = range((([depth, width] | max) + team - 1) // team), range(keys_at_once)
    let batch = group / {{ size(rows) }};
    let row = group % {{ size(rows) }};
    let member = i32(thread_number % {{ team }}u);
    let crew = i32(thread_number / {{ team }}u);
    let span = seen(batch, row);
# for c in own
    let q{{ c }} = select(vec4f(), load_q(batch, row, min(member + {{ c * team }}, {{ depth - 1 }})), member + {{ c * team }} < {{ depth }});
    var total{{ c }}: vec4f;
# endfor
    // A finite start keeps `peak - peak` from becoming NaN while every key so far is hidden.
    var peak = -3.4028234e38f;
    var mass = 0.0f;

    for (var start = span.x; start < span.y; start += {{ teams * keys_at_once }}) {
        // All loads come first, so that they wait for memory together.
# for n in each_key
        let key{{ n }} = min(start + {{ n * teams }} + crew, span.y - 1);
#   for c in own
        let k{{ n }}_{{ c }} = load_k(batch, key{{ n }}, min(member + {{ c * team }}, {{ depth - 1 }}));
        let v{{ n }}_{{ c }} = load_v(batch, key{{ n }}, min(member + {{ c * team }}, {{ width - 1 }}));
#   endfor
# endfor
        let dots = team_add(thread, array({% for n in each_key %}{% for c in own %}{{ " + " if c }}dot(q{{ c }}, k{{ n }}_{{ c }}){% endfor %}, {% endfor %}));
        let before = peak;
# for n in each_key
        let score{{ n }} = select({{ hidden }}, biased(batch, row, key{{ n }}, dots[{{ n }}]), start + {{ n * teams }} + crew < span.y);
        peak = max(peak, score{{ n }});
# endfor
        let fade = exp(max(before - peak, -200.0));
# for n in each_key
        let weight{{ n }} = exp(score{{ n }} - peak);
# endfor
        mass = mass * fade{% for n in each_key %} + weight{{ n }}{% endfor %};
# for c in own
        total{{ c }} = total{{ c }} * fade{% for n in each_key %} + weight{{ n }} * v{{ n }}_{{ c }}{% endfor %};
# endfor
    }

    let share = exp(max(peak - crews_max(thread, array(peak))[0], -200.0));
# for c in own
    shares[(crew * {{ own | length }} + {{ c }}) * {{ team }} + member] = total{{ c }} * share;
# endfor
    let whole = crews_add(thread, array(mass * share))[0];
    workgroupBarrier();
    if (thread < {{ width }}) {
        var sum = vec4f();
        for (var other = 0; other < {{ teams }}; other++) {
            sum += shares[other * {{ (own | length) * team }} + thread];
        }
        finish(batch, row, thread, select(sum / whole, vec4f({{ empty_row_value }}), bitcast<u32>(whole) == 0u));
    }
