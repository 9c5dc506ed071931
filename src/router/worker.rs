//! A worker's end of a router's link. When the link ends, so does every request that came by it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_channel::oneshot;
use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use tokio::{task::JoinSet, time::interval};

use super::wire::{Answer, Model, Order, Report};
use crate::{
    engine::Engine,
    link::{self, Link, Sender},
    request::{Cause, Event, Generate, Generation, Health, Request},
    serve::cache::PageKey,
};

const STATUS_EVERY: Duration = Duration::from_millis(100);

pub struct Worker {
    pub engine: Arc<Engine>,
    pub model: Model,
    /// Given to any router that asks, and never read here.
    pub description: Arc<Vec<u8>>,
}

impl Worker {
    /// Obeys one router until its link ends.
    pub async fn serve(&self, link: Link) -> link::Error {
        let Link { sender, mut receiver, .. } = link;
        let mut reported = self.engine.status();
        sender.send(&Report::Hello(self.model.clone(), reported.clone()));
        let (mut tasks, mut ticks) = (JoinSet::new(), interval(STATUS_EVERY));
        let mut stoppers: HashMap<u64, oneshot::Sender<Cause>> = HashMap::new();
        loop {
            tokio::select! {
                received = receiver.recv::<(u64, Order)>() => match received {
                    Err(error) => return error,
                    Ok(((number, Order::Stop(cause)), _)) => {
                        _ = stoppers.remove(&number).map(|stopper| stopper.send(cause));
                    }
                    Ok(((number, order), payload)) => {
                        let (stopper, stop) = oneshot::channel();
                        stoppers.insert(number, stopper);
                        let (engine, sender) = (self.engine.clone(), sender.clone());
                        let reply = Reply { engine, sender, number };
                        tasks.spawn(self.obey(order, &payload, reply, stop).map(move |()| number));
                    }
                },
                Some(Ok(number)) = tasks.join_next() => drop(stoppers.remove(&number)),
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

    fn obey(
        &self,
        order: Order,
        payload: &[u8],
        reply: Reply,
        stop: oneshot::Receiver<Cause>,
    ) -> BoxFuture<'static, ()> {
        match order {
            Order::Describe => {
                let answer = Report::Answer(reply.number, Answer::Described);
                let description = self.description.clone();
                async move { reply.sender.send_with(&answer, description) }.boxed()
            }
            Order::Probe => {
                let keys = payload.as_chunks().0.iter().copied().map(PageKey).collect();
                let pages = self.engine.cached_pages(keys);
                pages.map(move |pages| reply.send(Answer::Cached { pages })).boxed()
            }
            Order::Generate(request) => reply.generate(request.into_owned(), stop).boxed(),
            Order::Flush => {
                async move { reply.send(Answer::Flushed(reply.engine.flush_cache().await)) }.boxed()
            }
            Order::Observe(query) => {
                let observe = move || {
                    let json = Arc::new(reply.engine.recorder().answer(&query));
                    reply.sender.send_with(&Report::Answer(reply.number, Answer::Observed), json);
                };
                tokio::task::spawn_blocking(observe).map(drop).boxed()
            }
            Order::Stop(_) => async {}.boxed(),
        }
    }
}

/// The way back for one order's answers.
struct Reply {
    engine: Arc<Engine>,
    sender: Sender,
    number: u64,
}

impl Reply {
    fn send(&self, answer: Answer) {
        // On these the router chooses a worker, and must know this one's present load and health.
        let leads_to_choice = match &answer {
            Answer::Refused(end) | Answer::Event(Event::End(end)) => end.cause.blames_worker(),
            other => matches!(other, Answer::Cached { .. }),
        };
        if leads_to_choice {
            self.sender.send(&Report::Status(self.engine.status()));
        }
        self.sender.send(&Report::Answer(self.number, answer));
    }

    async fn generate(self, request: Request, mut stopped: oneshot::Receiver<Cause>) {
        let Generation { mut events, stop } = tokio::select! {
            _ = &mut stopped => return,
            admitted = self.engine.generate(request) => match admitted {
                Ok(generation) => generation,
                Err(ending) => return self.send(Answer::Refused(ending)),
            },
        };
        self.send(Answer::Admitted);
        let forward = async {
            while let Some(event) = events.next().await {
                self.send(Answer::Event(event));
                if !self.sender.has_room() {
                    self.sender.room().await;
                }
            }
        };
        tokio::select! {
            () = forward => {}
            Ok(cause) = stopped => stop.send(cause).unwrap_or_default(),
        }
    }
}
