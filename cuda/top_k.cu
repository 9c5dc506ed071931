// The best candidates of each row. The grid is (rows, slices).
//
// A long row is cut into slices, and each keeps its own best `keep`. Every winner is among those,
// still in the order of indices, so the block that finishes last selects from them.
#include "cache.cuh"
#include "select.cuh"

struct Params {
    Batch batch;
    ScoreTile tile;
    u32* selected;
    // `keep` for each block.
    float* finalist_scores;
    u32* finalists;
    u32* counters;
};

constexpr u32 NO_ENTRY = 0xffffffff;

KERNEL(top_k, Params) {
    const u32 row = p.tile.first_row + blockIdx.x, keep = p.tile.keep;
    if (row >= p.batch.live()) return;
    const u32 count = p.tile.candidates(p.batch.row(row));
    const u32 slices = min(gridDim.y, max(count / max(MIN_SLICE_SCORES, 2 * keep), 1u));
    if (blockIdx.y >= slices) return;
    u32* selected = p.selected + u64(row) * keep;
    if (count <= keep) {
        for (u32 place = threadIdx.x; place < keep; place += THREADS)
            selected[place] = place < count ? place : NO_ENTRY;
        return;
    }
    const float* scores = p.tile.scores_of(row);
    if (slices == 1) return select_best(scores, count, keep, [&](u32 place, u32 index) { selected[place] = index; });

    float* finalist_scores = p.finalist_scores + blockIdx.x * gridDim.y * keep;
    u32* finalists = p.finalists + blockIdx.x * gridDim.y * keep;
    const u32 first = count * blockIdx.y / slices, end = count * (blockIdx.y + 1) / slices;
    select_best(scores + first, end - first, keep, [&](u32 place, u32 index) {
        finalist_scores[blockIdx.y * keep + place] = scores[first + index];
        finalists[blockIdx.y * keep + place] = first + index;
    });
    if (!last_block(p.counters + blockIdx.x, slices)) return;
    select_best(finalist_scores, slices * keep, keep,
                [&](u32 place, u32 index) { selected[place] = load_fresh<u32>(finalists + index); });
}
