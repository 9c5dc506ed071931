// Addressing an `ops::Ring`, in 16-byte vectors.

fn ring_start(slot: u32, position: u32) -> u32 {
    return (slot * params.ring_rows + position % params.ring_rows) * params.ring_vectors;
}
