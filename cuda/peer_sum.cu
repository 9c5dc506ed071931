// A sum over the RANKS cards of a group, which write straight into each other's memory.
//
// A thread owns one piece of 8 bytes, and talks only to the thread of the same number on the other
// cards. In one shot it sends its piece to all and sums what it receives. With TWO_SHOT each block
// has an owner, which alone receives and sums, and sends the result back: half the bytes on four
// cards, for a second wait. Both sum in rank order, and so give the same bits.
//
// Why no fence or barrier is needed:
// - Every 4 bytes travel with the number of their round in one 64-bit word, stored and loaded
//   `relaxed.sys`. Such an access is atomic, so the word that shows the round also holds its data,
//   in whatever order a link delivers writes.
// - Rounds alternate between two slots. A thread cannot finish a round before every card has begun
//   it, and so has finished the one before, whose slot the next round overwrites.
// - No card reads another's memory, which some hosts do very slowly.
// The host keeps the grid small enough to be resident at once, so a waiting block starves no other.
#include "number.cuh"

enum Combine : u32 { ADD_BF16, ADD_F32, TAKE_OWNERS };

struct Params {
    Batch batch;
    // Each card's `[2, RANKS, MAX_PIECES]` packets, then its own count of rounds for each piece.
    ulonglong2* mailboxes[MAX_RANKS];
    // In host memory: 0, or one more than the rank that did not answer.
    volatile u32* alarm;
    uint2* values;
    u32 rank, patience, row_pieces, first_row, end_row;
    // With TAKE_OWNERS, rank `k` holds the `k`th run of this many rows.
    u32 run_rows;
};

// After this many polls, each further one sleeps for about a microsecond.
constexpr u32 EAGER_POLLS = 1024;

struct Channel {
    const Params& p;
    u32 piece, round;

    DEVICE ulonglong2* slot(u32 to, u32 from) const {
        return p.mailboxes[to] + (round % 2 * RANKS + from) * MAX_PIECES + piece;
    }

    DEVICE void send(u32 to, uint2 values) const {
        const u64 tag = u64(round) << 32;
        asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(slot(to, p.rank)), "l"(tag | values.x),
                     "l"(tag | values.y)
                     : "memory");
    }

    // Each rank starts with its successor, so that they do not all write to one card at once.
    DEVICE void send_to_all(uint2 values) const {
        UNROLL
        for (u32 i = 1; i < RANKS; i++) send((p.rank + i) % RANKS, values);
    }

    DEVICE bool poll(u32 from, uint2& values) const {
        u64 x, y;
        asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(x), "=l"(y)
                     : "l"(slot(p.rank, from))
                     : "memory");
        values = {u32(x), u32(y)};
        return u32(x >> 32) == round && u32(y >> 32) == round;
    }

    // Waits for the other ranks among COUNT from `first` on. False if the group has failed.
    template <u32 COUNT> DEVICE bool receive(u32 first, uint2 (&values)[COUNT], u32 patience) const {
        for (u32 polls = 0;; polls++) {
            u32 silent = RANKS;
            UNROLL
            for (u32 i = 0; i < COUNT; i++) {
                if (first + i != p.rank && !poll(first + i, values[i])) silent = first + i;
            }
            if (silent == RANKS) return true;
            if (polls < EAGER_POLLS) continue;
            if (polls % EAGER_POLLS == 0) {
                if (*p.alarm != 0) return false;
                if (polls >= patience) return *p.alarm = silent + 1, false;
            }
            __nanosleep(1000);
        }
    }
};

DEVICE uint2 combined(const uint2 (&parts)[RANKS], u32 holder) {
    Four sums = {};
    uint2 held = {};
    UNROLL
    for (u32 rank = 0; rank < RANKS; rank++) {
        const uint2 part = parts[rank];
        if (rank == holder) held = part;
        const Four values = COMBINE == ADD_BF16 ? unpack(part) : Four{__uint_as_float(part.x), __uint_as_float(part.y)};
        UNROLL
        for (u32 i = 0; i < 4; i++) sums[i] += values[i];
    }
    if (COMBINE == TAKE_OWNERS) return held;
    return COMBINE == ADD_BF16 ? pack(sums) : uint2{__float_as_uint(sums[0]), __float_as_uint(sums[1])};
}

KERNEL(peer_sum, Params) {
    const u32 piece = blockIdx.x * THREADS + threadIdx.x, row = piece / p.row_pieces;
    if (p.first_row + row >= min(p.end_row, p.batch.live())) return;
    u32* rounds = reinterpret_cast<u32*>(p.mailboxes[p.rank] + 2 * RANKS * MAX_PIECES);
    uint2* place = p.values + u64(p.first_row) * p.row_pieces + piece;
    await_inputs();
    const uint2 own = *place;
    const Channel channel = {p, piece, ++rounds[piece]};

    const u32 owner = blockIdx.x % RANKS;
    if (TWO_SHOT && owner != p.rank) {
        uint2 result[1] = {};
        channel.send(owner, own);
        // The owner may be waiting for another, and must be the first to name it.
        if (channel.receive(owner, result, 2 * p.patience)) *place = result[0];
        return;
    }
    if (!TWO_SHOT) channel.send_to_all(own);
    uint2 parts[RANKS];
    UNROLL
    for (u32 rank = 0; rank < RANKS; rank++) parts[rank] = own;
    if (!channel.receive(0, parts, p.patience)) return;
    const uint2 result = combined(parts, row / p.run_rows);
    if (TWO_SHOT) channel.send_to_all(result);
    *place = result;
}
