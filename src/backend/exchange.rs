//! Collectives through host memory, for backends whose devices cannot reach each other.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::{DeviceError, Result};
use crate::ops::ShareRows;

type Message = Arc<Vec<f32>>;

/// One rank's links to all ranks of its group, itself included. Each rank needs its own thread.
pub struct Exchange {
    to: Vec<Sender<Message>>,
    from: Vec<Receiver<Message>>,
}

impl Exchange {
    /// The links of each of `ranks` ranks, in rank order.
    pub fn group(ranks: u32) -> Vec<Self> {
        let mut group: Vec<_> = (0..ranks).map(|_| Self { to: vec![], from: vec![] }).collect();
        for sender in 0..group.len() {
            for receiver in 0..group.len() {
                let (to, from) = channel();
                group[sender].to.push(to);
                group[receiver].from.push(from);
            }
        }
        group
    }

    /// Every rank's values, in rank order. It waits for them, and fails if a rank has gone.
    pub fn gather(&self, values: Vec<f32>) -> Result<Vec<Message>> {
        let gone = |rank| DeviceError(format!("rank {rank} left during a collective"));
        let values = Arc::new(values);
        for (rank, to) in self.to.iter().enumerate() {
            to.send(values.clone()).map_err(|_| gone(rank))?;
        }
        self.from
            .iter()
            .enumerate()
            .map(|(rank, from)| from.recv().map_err(|_| gone(rank)))
            .collect()
    }

    /// The sum of every rank's values, added in rank order.
    pub fn all_reduce(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        let mut total = vec![0.0; values.len()];
        for part in self.gather(values)? {
            total.iter_mut().zip(part.iter()).for_each(|(total, value)| *total += value);
        }
        Ok(total)
    }

    /// Joins each rank's `rows` rows side by side, as [`AllGather`](crate::ops::AllGather) does.
    pub fn all_gather(&self, values: Vec<f32>, rows: usize) -> Result<Vec<f32>> {
        let parts = self.gather(values)?;
        let row_of = |row| {
            parts.iter().flat_map(move |part| &part[row * part.len() / rows..][..part.len() / rows])
        };
        Ok((0..rows).flat_map(row_of).copied().collect())
    }

    /// Takes each run of `op`'s words from the rank that holds it. Their bits are only moved.
    pub fn share(&self, op: &ShareRows, words: Vec<f32>) -> Result<Vec<f32>> {
        let run_words = (op.run_rows(self.to.len() as u32) * op.row_words) as usize;
        let parts = self.gather(words)?;
        let runs = parts.iter().enumerate().map(|(rank, part)| part.chunks(run_words).nth(rank));
        Ok(runs.flatten().flatten().copied().collect())
    }
}
