// Run once at start-up, to find two things that drivers do not report.

var<storage, read_write> out: array<u32>;

@compute @workgroup_size(1)
fn main() {
    out[0] = bitcast<u32>(unpack2x16float(params.subnormal).x);
    // Mesa 22 ends loops after 65,535 rounds. No compiler finds a closed form for this one.
    var state = 1u;
    for (var done = 0u; done < params.rounds; done++) {
        state = (state ^ (state >> 7u)) * 5u + 1u;
    }
    out[1] = state;
}
