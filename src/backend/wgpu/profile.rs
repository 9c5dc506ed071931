//! What a device is like, and the kernel variants that follow from it. All of it is pure.

/// The most invocations in a workgroup that every WebGPU device allows.
pub const MAX_THREADS: u32 = 256;
/// Keys that attention scores between two updates of its softmax.
pub const CHUNK_KEYS: u32 = 128;
/// The most heads whose sums fit an invocation's registers.
pub const MAX_HEADS: u32 = 16;
/// The most workgroups that share one head's keys: merging reads all their sums.
const MAX_SPLITS: u32 = 32;
/// About how many workgroups keep a large GPU busy.
const GPU_GROUPS: u32 = 512;
/// The lanes of a software rasteriser's vectors.
const SOFTWARE_LANES: u32 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// It runs on a CPU, where barriers are slow and so is a load whose address differs by lane.
    pub software: bool,
    pub subgroups: bool,
    /// `unpack2x16float` keeps subnormals.
    pub f16_subnormals: bool,
    /// No choice that could change a row's bits may depend on the size of the program.
    pub deterministic: bool,
    /// The largest buffer that a shader can be given.
    pub max_buffer_bytes: u64,
    /// The size beyond which matrices are split, and ops work on fewer rows at a time.
    pub split_bytes: u64,
}

/// How `include/product.wgsl` divides its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Inputs that an invocation keeps sums for.
    pub tokens: u32,
    /// Quads of columns in the unrolled loop: 2, 4 or 8.
    pub unroll: u32,
    pub bands: u32,
    pub token_threads: u32,
    /// Above 1 only if `bands` and `token_threads` are 1, and then at least `tokens`.
    pub slices: u32,
}

impl Tiling {
    /// Inputs that a workgroup takes.
    pub fn inputs(&self) -> u32 {
        self.tokens * self.token_threads
    }
}

/// How `include/attend.wgsl` divides its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attention {
    pub heads: u32,
    pub shares: u32,
    pub splits: u32,
}

impl Profile {
    /// A GPU with WebGPU's default limits and nothing more.
    #[cfg(test)]
    pub const PORTABLE: Self = Self {
        software: false,
        subgroups: false,
        f16_subnormals: false,
        deterministic: false,
        max_buffer_bytes: 128 << 20,
        split_bytes: 128 << 20,
    };

    /// The size of a workgroup that works on one row.
    pub fn row_threads(&self) -> u32 {
        if self.software { SOFTWARE_LANES } else { 128 }
    }

    /// The size of a workgroup whose invocations work alone.
    pub fn flat_threads(&self) -> u32 {
        if self.software { 64 } else { 128 }
    }

    /// The product for a matrix that meets about this many inputs.
    pub fn tiling(&self, inputs: u32) -> Tiling {
        // One pipeline for every size is the only way to be sure of a driver's rounding.
        let inputs = if self.deterministic { 8 } else { inputs };
        let tile =
            |tokens, unroll, slices| Tiling { tokens, unroll, bands: 1, token_threads: 1, slices };
        match (self.software, inputs) {
            (true, ..=1) => tile(1, 8, 1),
            (true, ..=8) => tile(4, 2, 1),
            (true, _) => tile(16, 2, 1),
            (false, ..=1) => tile(1, 8, 32),
            (false, ..=4) => tile(4, 4, 32),
            (false, ..=96) => tile(8, 2, 16),
            (false, _) => Tiling { bands: 4, token_threads: 8, ..tile(8, 2, 1) },
        }
    }

    /// Attention for `queries` queries in all, of which each `heads_per_key` share up to `keys`.
    pub fn attention(&self, queries: u32, heads_per_key: u32, width: u32, keys: u32) -> Attention {
        let shares = if self.software { 1 } else { (64 / (width / 4)).max(1) };
        if self.deterministic {
            return Attention { heads: head_tile(heads_per_key, MAX_HEADS), shares, splits: 1 };
        }
        // With few queries, a GPU gains more from extra workgroups than from reading a key once.
        let few = !self.software && queries < GPU_GROUPS;
        let heads = head_tile(heads_per_key, if few { 4 } else { MAX_HEADS });
        let splits = self.spread(queries / heads).min(keys.div_ceil(CHUNK_KEYS)).min(MAX_SPLITS);
        Attention { heads, shares, splits }
    }

    /// How many workgroups each of `tasks` tasks should have, if it can use them.
    pub fn spread(&self, tasks: u32) -> u32 {
        let groups = if self.software { 4 } else { GPU_GROUPS };
        groups.div_ceil(tasks.max(1))
    }

    /// How many workgroups share a row of `quads` in the hyper-connection's projection.
    pub fn mix_slices(&self, quads: u32) -> u32 {
        if self.software { 1 } else { quads.div_ceil(self.row_threads()) }
    }
}

/// How many of `heads` an invocation takes at once: the largest divisor up to `most`.
pub fn head_tile(heads: u32, most: u32) -> u32 {
    (1..=most).rfind(|&tile| heads.is_multiple_of(tile)).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deterministic_variants_ignore_the_size_of_the_program() {
        for software in [false, true] {
            let profile = Profile { software, deterministic: true, ..Profile::PORTABLE };
            for rows in [2, 5, 64, 8192] {
                assert_eq!(profile.tiling(rows), profile.tiling(1));
                let attention = |rows, keys| profile.attention(rows * 64, 64, 512, keys);
                assert_eq!(attention(rows, 1 << 20), attention(1, 128));
            }
        }
    }
}
