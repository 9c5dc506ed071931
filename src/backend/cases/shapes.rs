//! The model dimensions and the steps that cases are built for.

use crate::ops::Heads;

/// One rank's share of a V4 model.
#[derive(Clone, Copy)]
pub struct Dims {
    pub name: &'static str,
    pub hidden: u32,
    pub streams: u32,
    pub heads: u32,
    pub head: u32,
    pub rotary: u32,
    pub query_rank: u32,
    pub groups: u32,
    pub group_rank: u32,
    pub window: u32,
    pub index_heads: u32,
    pub index_width: u32,
    pub keep: u32,
    pub experts: u32,
    pub per_token: u32,
    pub expert_width: u32,
    pub vocab: u32,
}

/// One TP4 shard of DeepSeek-V4-Flash.
pub const FLASH: Dims = Dims {
    name: "flash",
    hidden: 4096,
    streams: 4,
    heads: 16,
    head: 512,
    rotary: 64,
    query_rank: 1024,
    groups: 2,
    group_rank: 1024,
    window: 128,
    index_heads: 64,
    index_width: 128,
    keep: 512,
    experts: 256,
    per_token: 6,
    expert_width: 512,
    vocab: 129_280,
};

/// A model in which no two sizes are equal, and none fills a tile unless it must.
pub const ODD: Dims = Dims {
    name: "odd",
    hidden: 384,
    streams: 3,
    heads: 18,
    head: 256,
    rotary: 32,
    query_rank: 640,
    groups: 3,
    group_rank: 128,
    window: 48,
    index_heads: 5,
    index_width: 256,
    keep: 21,
    experts: 7,
    per_token: 3,
    expert_width: 256,
    vocab: 1001,
};

/// SmolLM2-135M's heads.
pub const SMOL_HEADS: Heads = Heads { query: 9, kv: 3, width: 64 };

/// The sequences of a step, and the size of the program that runs it.
#[derive(Clone)]
pub struct Step {
    pub name: String,
    /// Each sequence's first position and its number of rows.
    pub sequences: Vec<(u32, u32)>,
    pub max_rows: u32,
    pub decode: bool,
}

impl Step {
    pub fn decode(name: &str, sequences: &[(u32, u32)], max_rows: u32) -> Self {
        Self { name: name.into(), sequences: sequences.into(), max_rows, decode: true }
    }

    pub fn prefill(name: &str, sequences: &[(u32, u32)], max_rows: u32) -> Self {
        Self { decode: false, ..Self::decode(name, sequences, max_rows) }
    }

    /// One row, which ends an entry of each ratio and has more candidates than Flash keeps.
    pub fn one() -> Self {
        Self::decode("one", &[(2303, 1)], 1)
    }

    /// Decoding, with drafts, at a sequence's start and across the ends of entries.
    pub fn few() -> Self {
        Self::decode("few", &[(0, 1), (2558, 3), (130, 1), (3, 1)], 8)
    }

    /// A fresh prompt, a chunk that starts inside an entry and outruns a ring, and a decode row.
    pub fn many() -> Self {
        Self::prefill("many", &[(0, 13), (2175, 1), (101, 157)], 256)
    }

    /// A shorter prefill for real widths, across the point where Flash starts to select.
    pub fn some() -> Self {
        Self::prefill("some", &[(2030, 35), (0, 6)], 128)
    }

    pub fn rows(&self) -> u32 {
        self.sequences.iter().map(|(_, rows)| rows).sum()
    }

    pub fn longest(&self) -> u32 {
        self.sequences.iter().map(|&(_, rows)| rows).max().unwrap_or(1)
    }

    pub fn context_tokens(&self) -> u32 {
        let end = self.sequences.iter().map(|(start, rows)| start + rows).max();
        end.unwrap_or(0).next_multiple_of(4096)
    }
}
