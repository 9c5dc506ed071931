//! The indexer: scoring compressed entries, and keeping the best.

use std::cmp::Reverse;

use super::memory::{Memory, pool_row, row_of};
use super::simd::dot;
use super::state::{angles, rotate};
use super::threads;
use crate::ops::{IndexScore, NO_ENTRY, Row, ScoreTile, TopK, hadamard, score_rank};

/// A live row of a tile.
struct Candidates {
    index: usize,
    row: Row,
    count: u32,
    first_score: usize,
}

fn candidates(tile: &ScoreTile, rows: &[Row]) -> Vec<Candidates> {
    let live = rows.iter().enumerate().take(tile.rows.end as usize).skip(tile.rows.start as usize);
    live.map(|(index, &row)| Candidates {
        index,
        row,
        count: (row.position + 1) / tile.ratio,
        first_score: (index - tile.rows.start as usize) * tile.stride as usize,
    })
    .collect()
}

pub fn index_score(op: &IndexScore, memory: &Memory) {
    let (rows, format) = (memory.rows(&op.batch), op.keys.format);
    let (queries, weights) =
        (memory.load(&op.queries, rows.len()), memory.load(&op.weights, rows.len()));
    let (rope, table, keys) =
        (memory.read(op.rope.table), memory.read(op.keys.table), memory.read(op.keys.buffer));
    let (rope, table, keys): (&[_], &[u32], &[u8]) = (&rope, &table, &keys);
    let mut scored = candidates(&op.tile, &rows);
    scored.retain(|candidates| candidates.count > op.tile.keep);

    let scores = threads::map(scored.len(), |i| {
        let Candidates { index, row, count, .. } = scored[i];
        let mut queries = row_of(&queries, op.queries.width, index).to_vec();
        for query in queries.chunks_mut(format.width as usize) {
            rotate(query, angles(&op.rope, rope, row.position), 1.0);
            if format.rotated() {
                hadamard(query);
            }
        }
        let mut key = vec![0.0; format.width as usize];
        let score = |entry| {
            format.decode(&keys[pool_row(&op.keys, table, row.slot, entry)], &mut key);
            let heads = queries.chunks(key.len()).zip(row_of(&weights, op.weights.width, index));
            heads.map(|(query, weight)| weight * dot(query, &key).max(0.0)).sum()
        };
        (0..count).map(score).collect::<Vec<f32>>()
    });
    let mut out = memory.write(op.tile.scores);
    for (candidates, scores) in scored.iter().zip(scores) {
        out[candidates.first_score..][..scores.len()].copy_from_slice(&scores);
    }
}

pub fn top_k(op: &TopK, memory: &Memory) {
    let (scores, keep) = (memory.read::<f32>(op.tile.scores), op.tile.keep as usize);
    for Candidates { index, count, first_score, .. } in
        candidates(&op.tile, &memory.rows(&op.batch))
    {
        let mut best: Vec<_> = (0..count).collect();
        if best.len() > keep {
            let order =
                |&entry: &u32| (Reverse(score_rank(scores[first_score + entry as usize])), entry);
            best.select_nth_unstable_by_key(keep, order);
            best[..keep].sort_unstable();
        }
        best.resize(keep, NO_ENTRY);
        memory.write(op.selected)[index * keep..][..keep].copy_from_slice(&best);
    }
}
