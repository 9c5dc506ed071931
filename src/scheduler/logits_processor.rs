//! Logits processing: a request's penalties, biases, barred stop tokens and grammar mask for each
//! row. All of it follows from the request and the tokens generated so far.

use std::collections::HashMap;

use crate::{
    executor::{LogitEdit, LogitsUpdate},
    request::{Grammar, Penalties, Request},
    text::grammar::Constraint,
};

/// The grammar compiler for the model's vocabulary.
pub type Compile<'a> = dyn Fn(&Grammar) -> Result<Constraint, String> + 'a;

#[derive(Clone)]
pub struct LogitsProcessor {
    frequency: f32,
    presence: f32,
    repetition: f32,
    /// One for each token that has a bias or has been penalised.
    edits: Vec<LogitEdit>,
    tallies: HashMap<u32, Tally>,
    constraint: Option<Constraint>,
    /// How many more tokens must come before a stop token may.
    stops_barred_for: u32,
}

#[derive(Clone)]
struct Tally {
    /// An index into [`LogitsProcessor::edits`].
    edit: usize,
    bias: f32,
    count: u32,
}

impl LogitsProcessor {
    /// Fails if the grammar does not compile or does not allow the tokens already generated.
    pub fn new(request: &Request, compile: &Compile<'_>) -> Result<Self, String> {
        let Penalties { frequency, presence, repetition, ref logit_bias } = request.penalties;
        let mut logits_processor = Self {
            frequency,
            presence,
            repetition,
            edits: Vec::new(),
            tallies: HashMap::new(),
            constraint: request.grammar.as_ref().map(compile).transpose()?,
            stops_barred_for: if request.stop_tokens.is_empty() {
                0
            } else {
                request.min_new_tokens
            },
        };
        for &(token, bias) in logit_bias {
            logits_processor.edit(token, |tally| tally.bias += bias);
        }
        request.generated.iter().try_for_each(|&token| logits_processor.advance(token))?;
        Ok(logits_processor)
    }

    fn penalises(&self) -> bool {
        self.frequency != 0.0 || self.presence != 0.0 || self.repetition != 1.0
    }

    pub fn has_grammar(&self) -> bool {
        self.constraint.is_some()
    }

    /// Whether any later sample may need its logits processed.
    pub fn is_active(&self) -> bool {
        self.penalises()
            || !self.edits.is_empty()
            || self.has_grammar()
            || self.stops_barred_for > 0
    }

    fn edit(&mut self, token: u32, change: impl FnOnce(&mut Tally)) {
        let tally = self.tallies.entry(token).or_insert_with(|| {
            self.edits.push(LogitEdit { token, repetition: 1.0, add: 0.0 });
            Tally { edit: self.edits.len() - 1, bias: 0.0, count: 0 }
        });
        change(tally);
        let edit = &mut self.edits[tally.edit];
        edit.add = tally.bias;
        if tally.count > 0 {
            edit.add -= self.presence + self.frequency * tally.count as f32;
            edit.repetition = self.repetition;
        }
    }

    pub fn advance(&mut self, token: u32) -> Result<(), String> {
        self.stops_barred_for = self.stops_barred_for.saturating_sub(1);
        if self.penalises() {
            self.edit(token, |tally| tally.count += 1);
        }
        self.constraint.as_mut().map_or(Ok(()), |constraint| constraint.advance(token))
    }

    /// The updates for the next token, and for the token after each draft that the output could
    /// go on from. If the grammar fails for a row, the rows end before it, with the reason.
    pub fn rows(
        &mut self,
        drafts: &[u32],
        stop_tokens: &[u32],
        vocab: u32,
    ) -> (Vec<LogitsUpdate>, Option<String>) {
        let mut rows = Vec::new();
        // Drafts are followed on a copy, which a grammar's error cannot spoil for the real tokens.
        let mut copy = (!drafts.is_empty()).then(|| self.clone());
        let (logits_processor, mut drafts) = (copy.as_mut().unwrap_or(self), drafts.iter());
        loop {
            let row = match logits_processor.next(stop_tokens, vocab) {
                Ok(row) => LogitsUpdate { sample: rows.len() as u32, ..row },
                Err(why) => return (rows, Some(why)),
            };
            let goes_on = drafts.next().is_some_and(|&draft| {
                row.allowed.as_ref().is_none_or(|mask| allows(mask, draft))
                    && !stop_tokens.contains(&draft)
                    && logits_processor.advance(draft).is_ok()
            });
            rows.push(row);
            if !goes_on {
                return (rows, None);
            }
        }
    }

    /// The update for the next token, as the step's sequence 0.
    pub fn next(&mut self, stop_tokens: &[u32], vocab: u32) -> Result<LogitsUpdate, String> {
        let mut allowed = self.constraint.as_mut().map(Constraint::allowed).transpose()?.flatten();
        if allowed.as_deref().is_some_and(allows_nothing) {
            return Err("it allows no token here".into());
        }
        if self.stops_barred_for > 0 {
            let mut mask = allowed.clone().unwrap_or_else(|| every_token(vocab));
            stop_tokens.iter().for_each(|&token| mask[token as usize / 32] &= !(1 << (token % 32)));
            // Where only a stop token may follow, the minimum length gives way.
            if !allows_nothing(&mask) {
                allowed = Some(mask);
            }
        }
        Ok(LogitsUpdate { edits: self.edits.clone(), allowed, ..LogitsUpdate::default() })
    }
}

fn every_token(vocab: u32) -> Vec<u32> {
    (0..vocab).step_by(32).map(|first| u32::MAX >> (32 - (vocab - first).min(32))).collect()
}

fn allows(mask: &[u32], token: u32) -> bool {
    mask[token as usize / 32] >> (token % 32) & 1 == 1
}

fn allows_nothing(mask: &[u32]) -> bool {
    mask.iter().all(|&word| word == 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulator::toy::compile;

    fn next(request: &Request) -> LogitsUpdate {
        let mut logits_processor = LogitsProcessor::new(request, &compile).unwrap();
        logits_processor.next(&request.stop_tokens, 100).unwrap()
    }

    #[test]
    fn penalties_count_generated_tokens_and_add_to_biases() {
        let logit_bias = vec![(7, 4.0), (8, 1.0), (8, 1.0)];
        let penalties = Penalties { frequency: 0.5, presence: 0.25, repetition: 1.5, logit_bias };
        let request = Request {
            prompt: vec![8, 3],
            generated: vec![7, 9, 7],
            penalties,
            ..Default::default()
        };
        let edit = |token, repetition, add| LogitEdit { token, repetition, add };
        assert_eq!(
            next(&request).edits,
            [edit(7, 1.5, 2.75), edit(8, 1.0, 2.0), edit(9, 1.5, -0.75)]
        );
    }

    #[test]
    fn stop_tokens_are_barred_until_the_minimum_length() {
        let mut request =
            Request { min_new_tokens: 2, stop_tokens: vec![0, 99], ..Default::default() };
        request.generated.push(5);
        assert_eq!(next(&request).allowed, Some(vec![!1, !0, !0, 0b0111]));
        request.generated.push(5);
        assert_eq!(next(&request).allowed, None);
    }

    #[test]
    fn a_finished_grammar_overrides_the_minimum_length() {
        let request = Request {
            grammar: Some(Grammar::from_lark("start: \"a\"")),
            generated: vec![97],
            min_new_tokens: 9,
            stop_tokens: vec![99],
            ..Default::default()
        };
        assert_eq!(next(&request).allowed, Some(vec![0, 0, 0, 0b1000]));
    }
}
