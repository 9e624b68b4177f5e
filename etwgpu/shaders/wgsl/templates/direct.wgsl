    let column = group % {{ size(across) }} * {{ tile.n }} + thread % {{ tile.n // 4 }} * 4;
    let row = group / {{ size(across) }} % {{ size(down) }} * {{ tile.m }} + thread / {{ tile.n // 4 }} * 4;
    let part = group / {{ size(across * down) }} % {{ tile.parts }};
    let batch = group / {{ size(across * down * tile.parts) }};
    if (row >= {{ size(rows) }} || column >= {{ size(columns) }}) { return; }

# for i in range(4)
    var total{{ i }}: {{ vector }};
# endfor
    for (var step = part * {{ size(share) }}; step < min((part + 1) * {{ size(share) }}, {{ size(steps) }}); step++) {
        // Rows past the edge repeat the last one, and their results are dropped.
# for name, first, deep, extent in (("a", "row", deep_a, rows), ("b", "column", deep_b, columns))
#   for n in range(4)
#     set place = "batch, min(%s + %d, %s), step, 0" % (first, n, size(extent - 1)) if deep else "batch, %s / 4, step, %d" % (first, n)
        let {{ name ~ n }} = bitcast<{{ vector }}>(unpack_{{ name }}({{ place }}, load_{{ name }}({{ place }})));
#   endfor
# endfor
# for k in range(4)
        let columns{{ k }} = {% if deep_b %}{{ vector }}(b0[{{ k }}], b1[{{ k }}], b2[{{ k }}], b3[{{ k }}]){% else %}b{{ k }}{% endif %};
#   for i in range(4)
        total{{ i }} += {{ "a%d[%d]" % ((i, k) if deep_a else (k, i)) }} * columns{{ k }};
#   endfor
# endfor
    }

    var totals = array(total0, total1, total2, total3);
    for (var i = 0; i < min(4, {{ size(rows) }} - row); i++) {
# if width == 4
        finish(part, batch, row + i, column >> 2u, totals[i]);
# else
        for (var n = 0; n < min(4, {{ size(columns) }} - column); n++) {
            finish(part, batch, row + i, column + n, totals[i][n]);
        }
# endif
    }
