// A cache whose rows are all in one pool: a row's place is its first vector.

#include "include/pool.wgsl"

var<storage, read> pool: array<vec4u>;

fn cache_vector(place: u32, at: u32) -> vec4u {
    return pool[place + at];
}

fn cache_word(place: u32, at: u32) -> u32 {
    return pool[place + at / 4u][at % 4u];
}
