// Choosing the best of many scores, with ties to the lower index. Needs workgroup.wgsl.

struct Ranked { rank: u32, index: u32 }

const NO_INDEX = 0xffffffffu;
const BELOW_ALL = Ranked(0u, NO_INDEX);
const ABOVE_ALL = Ranked(0xffffffffu, 0u);

// `ops::score_rank`, from a score's bits.
fn rank_of_bits(bits: u32) -> u32 {
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

fn ranked(score: f32, index: u32) -> Ranked {
    return Ranked(rank_of_bits(bitcast<u32>(score)), index);
}

fn precedes(a: Ranked, b: Ranked) -> bool {
    return a.rank > b.rank || (a.rank == b.rank && a.index < b.index);
}

fn better(a: Ranked, b: Ranked) -> Ranked {
    let first = precedes(a, b);
    return Ranked(select(b.rank, a.rank, first), select(b.index, a.index, first));
}

fn workgroup_best(thread: Thread, own: Ranked) -> Ranked {
    let rank = workgroup_max(thread, own.rank);
    return Ranked(rank, ~workgroup_max(thread, select(0u, ~own.index, own.rank == rank)));
}
