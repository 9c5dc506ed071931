//! Cases for the ops that only Llama-family models use.

use super::setup::{Paging, Setup};
use super::shapes::Step;
use crate::backend::Result;
use crate::ops::{AddNorm, Dtype, Encoding, Heads, Op, Over, PagedAttention, RopeStore, RowFormat};

const PAGING: Paging = Paging { ratio: 1, page_tokens: 16 };

pub fn add_norm(s: &mut Setup, step: &Step, over: Over, first: bool) -> Result<Op> {
    let (rows, width) = (s.rows(step, 1)?, 576);
    let residual = if first { vec![] } else { s.normal(rows.rows.len() * width as usize, 3.0) };
    Ok(Op::AddNorm(AddNorm {
        batch: rows.batch,
        over,
        residual: s.updated("residual", &rows, (Over::Rows, Dtype::F32, width), &residual)?,
        branch: s.tensor(&rows, s.activation, width)?,
        branch_scale: if first { 12.0 } else { 0.22 },
        first,
        norm: s.norm(width)?,
        out: s.out(&rows, over, width)?,
    }))
}

pub fn rope_store(
    s: &mut Setup,
    step: &Step,
    heads: Heads,
    kv: Encoding,
    (bias, normed): (bool, bool),
) -> Result<Op> {
    let (rows, width) = (s.rows(step, 1)?, (heads.query + 2 * heads.kv) * heads.width);
    Ok(Op::RopeStore(RopeStore {
        batch: rows.batch,
        heads,
        rope: s.rope(&rows, heads.width / 2)?,
        qkv: s.tensor(&rows, Dtype::F32, width)?,
        bias: bias.then(|| s.parameters(width, 1.0)).transpose()?,
        norm: normed.then(|| s.norm(2 * heads.width)).transpose()?,
        query_scale: if normed { 1.3 } else { 0.125 },
        queries: s.out(&rows, Over::Rows, heads.query * heads.width)?,
        pool: s.pool(
            &rows,
            RowFormat::new(kv, 2 * heads.kv * heads.width),
            PAGING,
            Some("cache"),
        )?,
    }))
}

pub fn paged_attention(s: &mut Setup, step: &Step, heads: Heads, kv: Encoding) -> Result<Op> {
    let (rows, width) = (s.rows(step, 1)?, heads.query * heads.width);
    let format = RowFormat::new(kv, 2 * heads.kv * heads.width);
    s.cost.flops +=
        rows.rows.iter().map(|row| 4 * u64::from(row.position + 1) * u64::from(width)).sum::<u64>();
    s.cost.bytes += rows
        .firsts()
        .map(|row| u64::from(row.position + row.after + 1) * u64::from(format.bytes()))
        .sum::<u64>();
    Ok(Op::PagedAttention(PagedAttention {
        batch: rows.batch,
        heads,
        queries: s.tensor(&rows, s.activation, width)?,
        pool: s.pool(&rows, format, PAGING, None)?,
        out: s.out(&rows, Over::Rows, width)?,
    }))
}
