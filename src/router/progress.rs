//! What a client has been sent, kept as the request that would continue from there on any worker.

use crate::request::{Cause, Ending, Event, Request};

pub struct Progress {
    pub request: Request,
    started: bool,
}

impl Progress {
    pub fn new(request: Request) -> Self {
        Self { request, started: false }
    }

    /// Notes a worker's event, and says whether the client has yet to be sent it.
    pub fn note(&mut self, event: &Event) -> bool {
        let request = &mut self.request;
        match event {
            Event::Started(_) => return !std::mem::replace(&mut self.started, true),
            Event::Scored(tokens) => {
                let next = request.score_prompt_from.map(|from| from.max(1) + tokens.len() as u32);
                request.score_prompt_from = next.filter(|&at| (at as usize) < request.prompt.len());
            }
            Event::Token(token) => {
                request.score_prompt_from = None;
                request.generated.push(token.id);
            }
            Event::End(_) => {}
        }
        true
    }

    /// The ending that the worker would have sent, if it was lost just after the last token.
    pub fn owed_ending(&self) -> Option<Ending> {
        let Request { generated, stop_tokens, max_new_tokens, .. } = &self.request;
        if stop_tokens.contains(generated.last()?) {
            return Some(Ending::new(Cause::StopToken, ""));
        }
        (generated.len() >= *max_new_tokens as usize).then(|| Ending::new(Cause::Length, ""))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::{CachedTokens, Token};

    fn progress() -> Progress {
        Progress::new(Request {
            prompt: vec![1; 6],
            max_new_tokens: 2,
            stop_tokens: vec![9],
            score_prompt_from: Some(0),
            ..Request::default()
        })
    }

    #[test]
    fn a_resumed_request_repeats_neither_its_start_nor_a_score() {
        let (mut progress, started) = (progress(), Event::Started(CachedTokens::default()));
        assert!(progress.note(&started) && !progress.note(&started));
        progress.note(&Event::Scored(vec![Token::default(); 3]));
        assert_eq!(progress.request.score_prompt_from, Some(4));
        progress.note(&Event::Scored(vec![Token::default(); 2]));
        assert_eq!(progress.request.score_prompt_from, None);
    }

    #[test]
    fn a_request_whose_last_token_arrived_is_not_resumed() {
        let owed = |ids: &[u32]| {
            let mut progress = progress();
            for &id in ids {
                progress.note(&Event::Token(Token { id, ..Token::default() }));
            }
            progress.owed_ending().map(|ending| ending.cause)
        };
        assert_eq!((owed(&[]), owed(&[5])), (None, None));
        assert_eq!((owed(&[9]), owed(&[5, 9])), (Some(Cause::StopToken), Some(Cause::StopToken)));
        assert_eq!(owed(&[5, 5]), Some(Cause::Length));
    }
}
