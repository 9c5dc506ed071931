//! The ops that choose tokens and carry them to the next step.

use super::Planner;
use crate::backend::wgpu::launch::Launch;
use crate::ops::{Accept, BARRED, Feed, Mask, NO_TARGET, Penalize, Sample};

impl Planner<'_> {
    pub(super) fn feed(&self, op: &Feed) -> Launch {
        self.by_item("feed", op.batch.max_rows, 1)
            .batch(&op.batch)
            .param("first_token", op.first_token)
            .param("shift", op.shift.cast_unsigned())
            .bind("cursors", op.cursors)
    }

    pub(super) fn accept(&self, op: &Accept) -> Launch {
        self.by_item("accept", op.batch.max_outputs, 1)
            .batch(&op.batch)
            .bind("draws", op.draws)
            .bind("picks", op.picks)
            .bind("cursors", op.cursors)
    }

    pub(super) fn penalize(&self, op: &Penalize) -> Launch {
        self.striding("penalize", op.max_edits, 1)
            .param("width", op.logits.width)
            .bind("edits", op.edits)
            .bind("logits", op.logits)
    }

    pub(super) fn mask(&self, op: &Mask) -> Launch {
        self.striding("mask", op.logits.width, op.max_masks)
            .param("width", op.logits.width)
            .float("barred", BARRED)
            .bind("masks", op.masks)
            .bind("logits", op.logits)
    }

    pub(super) fn sample(&self, op: &Sample) -> Launch {
        Launch::new("sample", [op.batch.max_outputs, 1, 1])
            .constant("THREADS", self.0.search_threads(op.logits.width))
            .constant("NO_TARGET", NO_TARGET)
            .constant("ALTERNATIVES", Sample::ALTERNATIVES)
            .batch(&op.batch)
            .param("width", op.logits.width)
            .bind("logits", op.logits)
            .bind("draws", op.draws)
            .bind("picks", op.picks)
            .bind("alternatives", op.alternatives)
    }
}
