// Adds up the sums of invocations that each took a slice of the columns. The includer has ITEMS
// sums, and puts each slice's in `cells` as `[slice][item]`.

const CELLS = LANES * TOKENS * SLICES;
// This many invocations add up cells first, which leaves at most eight for each item.
const ADDERS = min(8u * ITEMS, LANES * SLICES);

var<workgroup> cells: array<vec4f, CELLS>;

// Every invocation calls this, before any calls `item_total`.
fn fold_cells(index: u32) {
    workgroupBarrier();
    if index < ADDERS {
        var total = cells[index];
        for (var i = 1u; i < CELLS / ADDERS; i++) {
            total += cells[i * ADDERS + index];
        }
        cells[index] = total;
    }
    workgroupBarrier();
}

fn item_total(item: u32) -> vec4f {
    var total = cells[item];
    for (var i = 1u; i < ADDERS / ITEMS; i++) {
        total += cells[i * ITEMS + item];
    }
    return total;
}
