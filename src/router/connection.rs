//! A router's end of its link to one worker: many orders at once, each with its own answers.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use tokio::sync::mpsc;

use crate::rpc::{Answer, Order};
use crate::{
    request::{Cause, Ending, Event},
    transport::Sender,
};

/// A client that falls this many events behind has stopped reading.
const MAX_UNREAD_EVENTS: usize = 16_384;

type Inboxes = HashMap<u64, mpsc::Sender<(Answer, Vec<u8>)>>;

pub struct Connection {
    /// The incarnation of the worker's process.
    pub incarnation: u64,
    sender: Sender,
    numbers: AtomicU64,
    /// One for each order that awaits an answer. `None` once the link has ended.
    inboxes: Mutex<Option<Inboxes>>,
}

/// One order. Dropping it before its last answer stops the worker's work.
pub struct Exchange {
    connection: Arc<Connection>,
    number: u64,
    inbox: mpsc::Receiver<(Answer, Vec<u8>)>,
}

impl Connection {
    pub fn new(sender: Sender, incarnation: u64) -> Arc<Self> {
        let inboxes = Mutex::new(Some(Inboxes::new()));
        Arc::new(Self { incarnation, sender, numbers: AtomicU64::new(0), inboxes })
    }

    fn inboxes(&self) -> MutexGuard<'_, Option<Inboxes>> {
        self.inboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn order(self: &Arc<Self>, order: Order<'_>, payload: Arc<Vec<u8>>) -> Exchange {
        self.sender.room().await;
        let number = self.numbers.fetch_add(1, Ordering::Relaxed);
        let (answers, inbox) = mpsc::channel(MAX_UNREAD_EVENTS);
        self.inboxes().as_mut().map(|inboxes| inboxes.insert(number, answers));
        self.sender.send_with(&(number, order), payload);
        Exchange { connection: self.clone(), number, inbox }
    }

    /// Never waits, so one slow client holds up no other. A late answer is dropped.
    pub fn deliver(&self, number: u64, mut answer: Answer, payload: Vec<u8>) {
        let mut inboxes = self.inboxes();
        let Some(inboxes) = inboxes.as_mut() else { return };
        let Some(inbox) = inboxes.get(&number) else { return };
        if inbox.capacity() == 1 && !answer.is_last() {
            self.sender.send(&(number, Order::Stop(Cause::ClientStalled)));
            let detail = "the client stopped reading its response";
            answer = Answer::Event(Event::End(Ending::new(Cause::ClientStalled, detail)));
        }
        let is_last = answer.is_last();
        _ = inbox.try_send((answer, payload));
        if is_last {
            inboxes.remove(&number);
        }
    }

    /// Leaves every order, present or future, without further answers.
    pub fn close(&self) {
        *self.inboxes() = None;
    }
}

impl Exchange {
    /// The next answer and its payload, or `None` if the link has ended.
    pub async fn next(&mut self) -> Option<(Answer, Vec<u8>)> {
        self.inbox.recv().await
    }

    pub fn stop(&self, cause: Cause) {
        let awaited = self.connection.inboxes().as_mut().and_then(|all| all.remove(&self.number));
        if awaited.is_some() {
            self.connection.sender.send(&(self.number, Order::Stop(cause)));
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.stop(Cause::ClientGone);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{request::Token, transport};

    #[tokio::test]
    async fn a_client_that_stops_reading_costs_bounded_memory_and_its_worker_is_told() {
        let (near, mut far) = transport::pair().await;
        let connection = Connection::new(near.sender, 0);
        let mut exchange = connection.order(Order::Flush, Arc::default()).await;
        for _ in 0..2 * MAX_UNREAD_EVENTS {
            connection.deliver(0, Answer::Event(Event::Token(Token::default())), Vec::new());
        }
        let mut events = Vec::new();
        while let Some((Answer::Event(event), _)) = exchange.next().await {
            events.push(event);
        }
        assert_eq!(events.len(), MAX_UNREAD_EVENTS);
        assert!(
            matches!(events.last(), Some(Event::End(end)) if end.cause == Cause::ClientStalled)
        );
        assert!(matches!(far.receiver.recv().await, Ok(((0u64, Order::Flush), _))));
        let stop = far.receiver.recv().await;
        assert!(matches!(stop, Ok(((0u64, Order::Stop(Cause::ClientStalled)), _))));
    }
}
