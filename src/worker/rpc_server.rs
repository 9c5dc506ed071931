//! A worker's end of a router's link. When the link ends, so does every request that came by it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_channel::oneshot;
use futures_util::{
    FutureExt, StreamExt,
    stream::{self, BoxStream, SelectAll},
};
use tokio::time::interval;

use crate::rpc::{Answer, Model, Order, Report};
use crate::{
    request::{Cause, Event, Generate, Generation, Health, Request},
    scheduler::prefix_cache::PageKey,
    transport::{self, Link, Sender},
    worker::Engine,
};

const STATUS_EVERY: Duration = Duration::from_millis(100);
/// Few enough that the router starts on a large step's tokens while the rest are being sent.
const ANSWERS_PER_FRAME: usize = 128;

/// What is still to be said about one order.
type Answers = BoxStream<'static, Answer>;

pub struct RpcServer {
    pub engine: Arc<Engine>,
    pub model: Model,
    /// Given to any router that asks, and never read here.
    pub description: Arc<Vec<u8>>,
}

impl RpcServer {
    /// Obeys one router until its link ends.
    pub async fn serve(&self, link: Link) -> transport::Error {
        let Link { sender, mut receiver, .. } = link;
        let mut reported = self.engine.status();
        sender.send(&Report::Hello(self.model.clone(), reported.clone()));
        let (mut orders, mut ticks) = (Orders::default(), interval(STATUS_EVERY));
        loop {
            tokio::select! {
                received = receiver.recv::<(u64, Order)>() => match received {
                    Ok(((number, order), payload)) => {
                        self.handle(number, order, &payload, &mut orders, &sender);
                    }
                    Err(error) => return error,
                },
                // Without room, the next tick looks again.
                Some(answers) = orders.next_answers(), if sender.has_room() => {
                    if answers.iter().any(|(_, answer)| answer.leads_to_choice()) {
                        reported = self.engine.status();
                        sender.send(&Report::Status(reported.clone()));
                    }
                    sender.send(&Report::Answers(answers));
                }
                _ = ticks.tick() => {
                    let status = self.engine.status();
                    if status != reported || status.health != Health::Ready {
                        sender.send(&Report::Status(status.clone()));
                        reported = status;
                    }
                }
            }
        }
    }

    fn handle(
        &self,
        number: u64,
        order: Order,
        payload: &[u8],
        orders: &mut Orders,
        link: &Sender,
    ) {
        let engine = self.engine.clone();
        match order {
            Order::Describe => {
                let answer = Report::Answers(vec![(number, Answer::Described)]);
                link.send_with(&answer, self.description.clone());
            }
            Order::Probe => {
                let keys = payload.as_chunks().0.iter().copied().map(PageKey).collect();
                let answer = engine.cached_pages(keys).map(|pages| Answer::Cached { pages });
                orders.add(number, answer.into_stream().boxed());
            }
            Order::Generate(request) => {
                let (stopper, stopped) = oneshot::channel();
                orders.stoppers.insert(number, stopper);
                let mut request = request.into_owned();
                request.grammar.iter_mut().for_each(|grammar| orders.share(&mut grammar.lark));
                let answers = generate(engine, request, stopped);
                orders.add(number, answers.flatten_stream().boxed());
            }
            Order::Flush => {
                let answer = async move { Answer::Flushed(engine.flush_cache().await) };
                orders.add(number, answer.into_stream().boxed());
            }
            Order::Observe(query) => {
                let link = link.clone();
                tokio::task::spawn_blocking(move || {
                    let json = Arc::new(engine.recorder().answer(&query));
                    link.send_with(&Report::Answers(vec![(number, Answer::Observed)]), json);
                });
            }
            Order::Stop(cause) => _ = orders.stoppers.remove(&number).map(|stop| stop.send(cause)),
        }
    }
}

/// A link's unfinished orders. One task reads them all, so that a step's tokens share a frame.
#[derive(Default)]
struct Orders {
    answers: SelectAll<BoxStream<'static, (u64, Answer)>>,
    stoppers: HashMap<u64, oneshot::Sender<Cause>>,
    last_grammar: Arc<str>,
}

impl Orders {
    /// A request's choices come one after another, each with a copy of their grammar.
    fn share(&mut self, lark: &mut Arc<str>) {
        if *lark != self.last_grammar {
            self.last_grammar = lark.clone();
        }
        *lark = self.last_grammar.clone();
    }

    fn add(&mut self, number: u64, answers: Answers) {
        self.answers.push(answers.map(move |answer| (number, answer)).boxed());
    }

    /// Waits for an answer, and adds those that are ready too. Safe to cancel.
    async fn next_answers(&mut self) -> Option<Vec<(u64, Answer)>> {
        let (mut next, mut answers) = (Some(self.answers.next().await?), Vec::new());
        while let Some((number, answer)) = next.take() {
            if answer.is_last() {
                self.stoppers.remove(&number);
            }
            // Scores can take megabytes, and a frame has a limit.
            let is_large = matches!(answer, Answer::Event(Event::Scored(_)));
            answers.push((number, answer));
            if !is_large && answers.len() < ANSWERS_PER_FRAME {
                next = self.answers.next().now_or_never().flatten();
            }
        }
        Some(answers)
    }
}

async fn generate(
    engine: Arc<Engine>,
    request: Request,
    mut stopped: oneshot::Receiver<Cause>,
) -> Answers {
    let admitted = tokio::select! {
        _ = &mut stopped => return stream::empty().boxed(),
        admitted = engine.generate(request) => admitted,
    };
    match admitted {
        Err(ending) => stream::iter([Answer::Refused(ending)]).boxed(),
        Ok(Generation { events, stop }) => {
            let stopped = stopped.map(|cause| cause.map(|cause| stop.send(cause)));
            let events = events.take_until(stopped).map(Answer::Event);
            stream::iter([Answer::Admitted]).chain(events).boxed()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::Token;

    #[test]
    fn the_tokens_of_one_step_share_frames_and_scores_end_theirs() {
        let mut orders = Orders::default();
        let mut frames = |events: Vec<Event>| {
            for (number, event) in (0..).zip(events) {
                let answers = stream::iter([Answer::Event(event)]).chain(stream::pending());
                orders.add(number, answers.boxed());
            }
            let frames = std::iter::from_fn(|| orders.next_answers().now_or_never().flatten());
            frames.map(|answers| answers.len()).collect::<Vec<_>>()
        };
        assert_eq!(frames(vec![Event::Token(Token::default()); 200]), [128, 72]);
        assert_eq!(frames(vec![Event::Scored(Vec::new()); 3]), [1, 1, 1]);
    }
}
