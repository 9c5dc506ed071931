//! Grouped-query attention over a paged cache, for Llama-family models.

use super::attention::{attend, decode_rows};
use super::memory::{Memory, pool_row, row_of};
use super::residual::normalize_in_place;
use super::simd::add_scaled;
use super::state::angles;
use super::tuned::History;
use super::{Variant, threads};
use crate::ops::{Heads, PagedAttention, RopeStore, RowFormat};

pub fn rope_store(op: &RopeStore, memory: &Memory) {
    let (rows, Heads { query, kv, width }) = (memory.rows(&op.batch), op.heads);
    let (rope, table) = (memory.read(op.rope.table), memory.read(op.pool.table));
    let (qkv, bias) = (memory.view(&op.qkv, rows.len()), op.bias.map(|bias| memory.read(bias)));
    let (qkv, bias, rope): (&[f32], _, &[[f32; 2]]) = (&qkv, bias.as_deref(), &rope);
    let norm = op.norm.map(|norm| (memory.read(norm.weight), norm.eps));
    let norm: Option<(&[f32], f32)> = norm.as_ref().map(|(weights, eps)| (&**weights, *eps));
    // Fills `out` with a row's heads from `first` on. All but the values are rotated.
    let heads_of = |index: usize, first: u32, out: &mut [f32]| {
        let columns = (first * width) as usize..(first * width) as usize + out.len();
        out.copy_from_slice(&row_of(qkv, op.qkv.width, index)[columns.clone()]);
        if let Some(bias) = bias {
            add_scaled(out, 1.0, &bias[columns]);
        }
        for (head, number) in out.chunks_mut(width as usize).zip(first..query + kv) {
            if let Some((weights, eps)) = norm {
                normalize_in_place(head, row_of(weights, width, (number >= query).into()), eps);
            }
            if number < query {
                head.iter_mut().for_each(|value| *value *= op.query_scale);
            }
            let (first, second) = head.split_at_mut(op.rope.pairs as usize);
            let angles = angles(&op.rope, rope, rows[index].position);
            for ((a, b), [cos, sin]) in first.iter_mut().zip(second).zip(angles) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
    };
    memory.fill(&op.queries, rows.len(), |queries| {
        threads::for_each_row(queries, op.queries.width, |index, out| heads_of(index, 0, out));
    });
    let mut stored = vec![0.0; (2 * kv * width) as usize];
    for (index, row) in rows.iter().enumerate() {
        heads_of(index, query, &mut stored);
        let place = pool_row(&op.pool, &table, row.slot, row.position);
        op.pool.format.encode(&stored, &mut memory.write(op.pool.buffer)[place]);
    }
}

/// The rows of a prompt that share one reading of its keys.
const SHARING_ROWS: usize = 64;

pub fn paged_attention(op: &PagedAttention, memory: &Memory, variant: Variant) {
    let (rows, Heads { query, kv, width }) = (memory.rows(&op.batch), op.heads);
    let queries = memory.view(&op.queries, rows.len());
    let (table, pool) = (memory.read(op.pool.table), memory.read(op.pool.buffer));
    let (queries, table, pool): (&[f32], &[u32], &[u8]) = (&queries, &table, &pool);
    let format = RowFormat::new(op.pool.format.encoding, width);
    let (kv, group_width) = (kv as usize, query / kv * width);

    // A task is one key head for a run of one sequence's rows.
    let indices: Vec<_> = (0..rows.len()).collect();
    let sequences = indices.chunk_by(|_, &next| rows[next].before > 0);
    let runs: Vec<_> = sequences.flat_map(|indices| indices.chunks(SHARING_ROWS)).collect();
    let results = threads::map(runs.len() * kv, |task| {
        let (run, head) = (runs[task / kv], task % kv);
        let last = rows[run[run.len() - 1]];
        let stored = |position| {
            let stored = &pool[pool_row(&op.pool, table, last.slot, position)];
            (row_of(stored, format.bytes(), head), row_of(stored, format.bytes(), kv + head))
        };
        let history: Vec<_> = (0..last.position + 1).map(stored).collect();
        let queries = run.iter().flat_map(|&index| {
            let seen = rows[index].position as usize + 1;
            let group = row_of(queries, group_width, index * kv + head);
            group.chunks(width as usize).map(move |query| (query, seen))
        });
        if variant == Variant::Tuned {
            return History::new(format, &history).attend(&queries.collect::<Vec<_>>());
        }
        let keys = decode_rows(format, history.iter().map(|&(key, _)| key));
        let values = decode_rows(format, history.iter().map(|&(_, value)| value));
        let one = |(query, seen)| attend(query, &keys[..seen * width as usize], &values, None);
        queries.flat_map(one).collect()
    });
    memory.fill(&op.out, rows.len(), |out| {
        for (task, results) in results.iter().enumerate() {
            for (index, result) in runs[task / kv].iter().zip(results.chunks(group_width as usize))
            {
                out[(index * kv + task % kv) * result.len()..][..result.len()]
                    .copy_from_slice(result);
            }
        }
    });
}
