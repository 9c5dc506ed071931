// One block's share of `weights · x`, for `project` and `moe`. Sums are f32.
//
// Weights take the 16-row side of the instruction and tokens the 8-row side. Each warp multiplies
// TILES tiles of weights by all of the block's TOKENS tokens, so a weight is read and expanded once.
// The warps stand ROW_WARPS along the matrix's rows by COL_WARPS along its columns.
//
// The columns are cut into `COL_WARPS * FOLDS` segments, each summed from zero and then added in
// order. With few tokens, warps take a segment each; with many, a warp walks FOLDS of them. Equal
// products of the two therefore give equal bits.
//
// A stage of the pipeline holds, for each segment in progress, one slab of each tile and the same
// columns of each token. PACKINGS has a bit for each packing that the kernel will meet.
#pragma once
#include "weights.cuh"

static_assert(ROW_WARPS * COL_WARPS == WARPS && (COL_WARPS == 1 || FOLDS == 1), "see Tiling");

constexpr u32 OCTETS = ceil_div(TOKENS, 8);
constexpr u32 TOKEN_SLAB_BYTES = SLAB_COLS * sizeof(bf16);
constexpr u32 TOKEN_PIECES = TOKEN_SLAB_BYTES / 16;
constexpr u32 MAX_STAGES = 8;

DEVICE u32 row_warp() { return warp() % ROW_WARPS; }
DEVICE u32 col_warp() { return COL_WARPS == 1 ? 0 : warp() / ROW_WARPS; }

// A warp's results, as `mma_step` arranges them.
struct Sums {
    Four at[TILES][OCTETS];

    // Calls `visit(index, four)` for each of the COUNT fours.
    static constexpr u32 COUNT = TILES * OCTETS;
    template <class Visit> DEVICE void each(Visit visit) {
        UNROLL
        for (u32 i = 0; i < COUNT; i++) visit(i, at[i / OCTETS][i % OCTETS]);
    }

    // Calls `visit(token, pairs)` for this lane's live tokens. `pairs[tile]` holds rows
    // `2 * quad` and `2 * quad + 1` of that tile.
    template <class Visit> DEVICE void each_token(u32 tokens, Visit visit) const {
        UNROLL
        for (u32 i = 0; i < 2 * OCTETS; i++) {
            const u32 token = i / 2 * 8 + 2 * member() + i % 2;
            float2 pairs[TILES];
            UNROLL
            for (u32 t = 0; t < TILES; t++) pairs[t] = {at[t][i / 2][i % 2], at[t][i / 2][2 + i % 2]};
            if (token < tokens) visit(token, pairs);
        }
    }
};

struct Product {
    // This warp's weights, which it leaves alone unless it is `active`.
    Tile tiles[TILES];
    bool active;
    u32 packing, cols;
    // The block's columns.
    u32 first_slab, end_slab;
    const bf16* x;
    u32 x_width, tokens;
};

template <u32 PACKING> struct Pipeline {
    static constexpr u32 SLAB_BYTES = slab_bytes(PACKING);
    static constexpr u32 X_BYTES = COL_WARPS * TOKENS * TOKEN_SLAB_BYTES;
    static constexpr u32 STAGE_BYTES = ceil_div(X_BYTES + WARPS * TILES * SLAB_BYTES, 128) * 128;
    static constexpr u32 STAGES = lesser(SHARED_BYTES / STAGE_BYTES, MAX_STAGES);
    static_assert(STAGES >= 2, "copies must overlap the products");
    // The warps of one segment copy its tokens together.
    static constexpr u32 TOKENS_PER_COPY = ROW_WARPS * 32 / TOKEN_PIECES;
    static constexpr u32 COPIES = ceil_div(TOKENS, TOKENS_PER_COPY);

    const Product& product;
    // This warp's segment is `slab..end`, and the copies have reached `fetched`.
    u32 slab, fetched, end;
    // Where this thread's next pieces are. Tokens are `starts` 16-byte pieces further on.
    const u8* next_weights[TILES];
    const uint4* next_x;
    u32 starts[COPIES];
    // The offsets of the stages that are read and filled next.
    u32 reading, filling;

    DEVICE static u32 copied_token(u32 copy) {
        return copy * TOKENS_PER_COPY + (row_warp() * 32 + lane()) / TOKEN_PIECES;
    }
    DEVICE static u32 slab_offset(u32 tile) { return X_BYTES + (warp() * TILES + tile) * SLAB_BYTES; }
    DEVICE static u32 x_offset(u32 token, u32 piece) {
        return (col_warp() * TOKENS + token) * TOKEN_SLAB_BYTES + swizzled(token, piece);
    }
    DEVICE static void advance(u32& stage) { stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; }
    // Only a bf16 matrix can end in the middle of a slab.
    DEVICE bool has_column(u32 of_slab, u32 col) const {
        return PACKING != PACKED_BF16 || of_slab * SLAB_COLS + col < product.cols;
    }

    // Commits one group of copies, which is empty past the segment's end.
    DEVICE void fetch() {
        const u32 stage = shared_address(dynamic_shared) + filling, piece = lane() % TOKEN_PIECES;
        const bool more = fetched < end;
        UNROLL
        for (u32 t = 0; t < TILES; t++) {
            UNROLL
            for (u32 line = 0; line < SLAB_BYTES; line += LINE_BYTES) {
                const bool exists =
                    line + lane() * 16 < SLAB_BYTES && has_column(fetched, line / (2 * LINE_BYTES) * STEP);
                copy_async_if(more && product.active && exists, stage + slab_offset(t) + lane() * 16 + line,
                              next_weights[t] + line);
            }
            next_weights[t] += SLAB_BYTES;
        }
        UNROLL
        for (u32 copy = 0; copy < COPIES; copy++) {
            const bool exists = copied_token(copy) < product.tokens && has_column(fetched, piece * 8);
            copy_async_if(more && exists,
                          stage + x_offset(copied_token(0), piece) + copy * TOKENS_PER_COPY * TOKEN_SLAB_BYTES,
                          next_x + starts[copy]);
        }
        commit_copies();
        next_x += TOKEN_PIECES;
        fetched++;
        advance(filling);
    }

    // A token that is not live has whatever was in shared memory, which reaches only its own sums.
    DEVICE void consume(Sums& sums, const u32 (&scales)[TILES]) const {
        constexpr u32 OCTETS_PER_TEST = ceil_div(OCTETS, 4);
        const u8* stage = dynamic_shared + reading;
        UNROLL
        for (u32 step = 0; step < 2; step++) {
            if (step > 0 && !has_column(slab, STEP)) break;
            uint4 rows[TILES][2];
            UNROLL
            for (u32 t = 0; t < TILES; t++) expand_step<PACKING>(rows[t], stage + slab_offset(t), step, scales[t]);
            const u8* x = stage + x_offset(quad() % TOKENS, 4 * step + member());
            UNROLL
            for (u32 octet = 0; octet < OCTETS; octet++) {
                if (octet > 0 && octet % OCTETS_PER_TEST == 0 && octet * 8 >= product.tokens) break;
                const uint4 values = load<uint4>(x + octet * 8 * TOKEN_SLAB_BYTES);
                UNROLL
                for (u32 t = 0; t < TILES; t++) mma_step(sums.at[t][octet], rows[t], values);
            }
        }
    }

    // Adds the next `rounds` slabs to `sums`. All warps keep step, whether or not they have work.
    DEVICE void run_segment(Sums& sums, u32 rounds) {
        UNROLL_BY(1)
        for (const u32 stop = slab + rounds; slab < stop; slab++) {
            const bool working = product.active && slab < end;
            u32 scales[TILES] = {};
            if (PACKING == PACKED_FP8 && working) {
                UNROLL
                for (u32 t = 0; t < TILES; t++)
                    scales[t] = __ldg(product.tiles[t].scales + slab / (FP8_BLOCK / SLAB_COLS));
            }
            await_copies<STAGES - 2>();
            __syncthreads();
            fetch();
            if (working) consume(sums, scales);
            advance(reading);
        }
    }

    template <class RowOf> DEVICE void run(Sums& sums, RowOf row_of) {
        const u32 rounds = ceil_div(product.end_slab - product.first_slab, COL_WARPS * FOLDS);
        fetched = slab = product.first_slab + col_warp() * rounds;
        end = min(slab + rounds * FOLDS, product.end_slab);
        UNROLL
        for (u32 t = 0; t < TILES; t++) next_weights[t] = product.tiles[t].slabs + slab * SLAB_BYTES + lane() * 16;
        next_x = reinterpret_cast<const uint4*>(product.x) + slab * TOKEN_PIECES + lane() % TOKEN_PIECES;
        UNROLL
        for (u32 copy = 0; copy < COPIES; copy++)
            starts[copy] = row_of(min(copied_token(copy), product.tokens - 1)) * (product.x_width / 8);
        UNROLL
        for (u32 stage = 1; stage < STAGES; stage++) fetch();

        if constexpr (FOLDS == 1) run_segment(sums, rounds);
        UNROLL_BY(1)
        for (u32 fold = 0; FOLDS > 1 && fold < FOLDS; fold++) {
            Sums segment = {};
            run_segment(segment, rounds);
            sums.each([&](u32 i, Four& sum) { sum.add(1.0f, segment.at[i / OCTETS][i % OCTETS]); });
        }
        if (PACKING != PACKED_BF16) sums.each([](u32, Four& sum) { sum.scale(HEADROOM); });
    }
};

// Adds the other segments' sums to those of the first.
DEVICE void join_segments(Sums& sums) {
    static_assert(COL_WARPS == 1 || WARPS * Sums::COUNT * LINE_BYTES <= SHARED_BYTES, "the sums reuse the stages");
    const auto place = [](u32 segment, u32 i) {
        return dynamic_shared + ((segment * ROW_WARPS + row_warp()) * Sums::COUNT + i) * LINE_BYTES + lane() * 16;
    };
    __syncthreads();
    if (col_warp() > 0) sums.each([&](u32 i, Four& sum) { store_four(place(col_warp(), i), sum); });
    __syncthreads();
    if (col_warp() > 0) return;
    UNROLL
    for (u32 segment = 1; segment < COL_WARPS; segment++)
        sums.each([&](u32 i, Four& sum) { sum.add(1.0f, load_four(place(segment, i))); });
}

template <u32 PACKING, class RowOf> DEVICE void multiply_if_packed(Sums& sums, const Product& product, RowOf row_of) {
    if constexpr (PACKINGS >> PACKING & 1) {
        if (PACKINGS == 1 << PACKING || product.packing == PACKING) Pipeline<PACKING>{product}.run(sums, row_of);
    }
}

// Token `i` is row `row_of(i)` of `x`. The whole block calls this once; it is true in the warps
// that end up with results.
template <class RowOf> DEVICE bool multiply(Sums& sums, const Product& product, RowOf row_of) {
    sums = {};
    multiply_if_packed<PACKED_BF16>(sums, product, row_of);
    multiply_if_packed<PACKED_FP8>(sums, product, row_of);
    multiply_if_packed<PACKED_FP4>(sums, product, row_of);
    if constexpr (COL_WARPS > 1) join_segments(sums);
    return product.active && col_warp() == 0;
}

// Gives this warp its adjacent tiles out of `first_tile..end_tile`, for block `block` of those
// that share them, and returns the index of its first.
DEVICE u32 take_tiles(Product& product, const Weights& weights, u32 matrix, u32 first_tile, u32 end_tile, u32 block) {
    const u32 mine = first_tile + (block * ROW_WARPS + row_warp()) * TILES;
    product.active = mine < end_tile;
    UNROLL
    for (u32 t = 0; t < TILES; t++) product.tiles[t] = weights.tile(matrix, min(mine + t, end_tile - 1));
    return mine;
}

// A product over all the columns of `weights`, still without its tiles.
DEVICE Product whole_product(const Weights& weights, const bf16* x, u32 x_width, u32 tokens) {
    return {{}, true, weights.packing, weights.cols, 0, ceil_div(weights.cols, SLAB_COLS), x, x_width, tokens};
}
