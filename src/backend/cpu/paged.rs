//! Grouped-query attention over a paged cache, for Llama-family models.

use super::attention::{attend, decode_rows};
use super::memory::{Memory, pool_row, row_of};
use super::simd::add_scaled;
use super::state::angles;
use super::threads;
use crate::ops::{Heads, PagedAttention, RopeStore, RowFormat};

pub fn rope_store(op: &RopeStore, memory: &Memory) {
    let (rows, Heads { query, kv, width }) = (memory.rows(&op.batch), op.heads);
    let (rope, table) = (memory.read(op.rope.table), memory.read(op.pool.table));
    let (mut qkv, mut queries) = (memory.load(&op.qkv, rows.len()), Vec::new());
    for (row, qkv) in rows.iter().zip(qkv.chunks_mut(op.qkv.width as usize)) {
        if let Some(bias) = op.bias {
            add_scaled(qkv, 1.0, &memory.read(bias));
        }
        for head in qkv.chunks_mut(width as usize).take((query + kv) as usize) {
            let (first, second) = head.split_at_mut(op.rope.pairs as usize);
            let angles = angles(&op.rope, &rope, row.position);
            for ((a, b), [cos, sin]) in first.iter_mut().zip(second).zip(angles) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
        let (own_queries, stored) = qkv.split_at(op.queries.width as usize);
        queries.extend_from_slice(own_queries);
        let place = pool_row(&op.pool, &table, row.slot, row.position);
        op.pool.format.encode(stored, &mut memory.write(op.pool.buffer)[place]);
    }
    memory.store(&op.queries, &queries);
}

pub fn paged_attention(op: &PagedAttention, memory: &Memory) {
    let (rows, Heads { query, kv, width }) = (memory.rows(&op.batch), op.heads);
    let queries = memory.load(&op.queries, rows.len());
    let (table, pool) = (memory.read(op.pool.table), memory.read(op.pool.buffer));
    let (table, pool): (&[u32], &[u8]) = (&table, &pool);
    let format = RowFormat::new(op.pool.format.encoding, width);

    let out = threads::map(rows.len() * kv as usize, |group| {
        let (row, head) = (&rows[group / kv as usize], group % kv as usize);
        let history = |head: usize| {
            let stored = (0..=row.position).map(|p| &pool[pool_row(&op.pool, table, row.slot, p)]);
            decode_rows(format, stored.map(|stored| row_of(stored, format.bytes(), head)))
        };
        let (keys, values) = (history(head), history(kv as usize + head));
        let queries = row_of(&queries, query / kv * width, group).chunks(width as usize);
        queries.flat_map(|query| attend(query, &keys, &values, None)).collect::<Vec<_>>()
    });
    memory.store(&op.out, &out.concat());
}
