//! The real scheduler and cache, driven in virtual time over a fake device and a fake disk.
//!
//! After every event, all memory is accounted for. At every ending, the output is compared with the
//! request's solo run.

mod admission;
mod caching;
pub mod device;
mod kv_transfer;
pub mod model;
mod random;
mod scheduling;
mod speculation;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use self::device::Device;
use super::{
    Action, Config, Record, RequestId, Scheduler, Sequence,
    kv_transfer::protocol::{Message, PeerId},
    prefix_cache::{Bytes, DiskDone, DiskOp, EntryName},
};
use crate::{
    executor::{Layout, Work},
    request::{CachedTokens, Cause, Ending, Event, Request, Token},
};

/// A step takes this long, and [`ROW_TIME`] more for each row of a prompt.
const STEP_TIME: Duration = Duration::from_millis(10);
const ROW_TIME: Duration = Duration::from_millis(1);

/// A prompt that shares no page with one of another `topic`, and starts every longer one.
pub fn prompt(topic: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(topic);
    (0..length).map(|_| random.u32(..model::END_TOKEN)).collect()
}

pub fn request(prompt: Vec<u32>, max_new_tokens: u32) -> Request {
    Request { prompt, max_new_tokens, ..Request::default() }
}

/// What one client has received.
#[derive(Default)]
struct Transcript {
    request: Request,
    admitted: bool,
    started: Option<CachedTokens>,
    scored: Vec<Token>,
    tokens: Vec<Token>,
    cause: Option<Cause>,
    record: Record,
    ended_at: Duration,
}

impl Transcript {
    fn receive(&mut self, event: Event) {
        assert!(self.admitted && self.cause.is_none(), "{event:?} outside the request's life");
        assert_eq!(self.started.is_none(), matches!(event, Event::Started(_)), "{event:?}");
        match event {
            Event::Started(cached) => self.started = Some(cached),
            Event::Scored(tokens) if self.tokens.is_empty() => self.scored.extend(tokens),
            Event::Token(token) => self.tokens.push(token),
            _ => panic!("{event:?} is out of place"),
        }
    }

    fn end(&mut self, cause: Cause, layout: &Layout) {
        assert!(self.cause.replace(cause).is_none(), "a second ending");
        let solo = model::solo(&self.request, layout);
        if matches!(cause, Cause::StopToken | Cause::Length | Cause::GrammarFailed) {
            assert_eq!(
                (&self.scored, &self.tokens, cause),
                (&solo.scored, &solo.tokens, solo.cause)
            );
        } else {
            assert!(solo.scored.starts_with(&self.scored) && solo.tokens.starts_with(&self.tokens));
        }
    }

    fn cached(&self) -> CachedTokens {
        self.started.expect("the request started")
    }

    /// The prompt and the reply, with which a next turn begins.
    fn conversation(&self) -> Vec<u32> {
        let Request { prompt, generated, .. } = &self.request;
        let reply = self.tokens.iter().map(|token| token.id);
        prompt.iter().chain(generated).copied().chain(reply).collect()
    }
}

#[derive(Default)]
struct Disk {
    files: BTreeMap<EntryName, Bytes>,
    reads: VecDeque<(u64, EntryName)>,
    changes: VecDeque<DiskOp>,
    /// No read ends while this is set.
    hung: bool,
    full: bool,
}

impl Disk {
    fn finish_read(&mut self, index: usize) -> Option<DiskDone> {
        let (id, name) = if self.hung { None } else { self.reads.remove(index) }?;
        Some(DiskDone::Read { id, bytes: self.files.get(&name).map(|bytes| bytes.to_vec()) })
    }

    /// Does the removals before the next write, and that write.
    fn finish_write(&mut self) -> Option<DiskDone> {
        loop {
            match self.changes.pop_front()? {
                DiskOp::Remove(name) => drop(self.files.remove(&name)),
                DiskOp::Write { name, bytes } => {
                    self.files.extend((!self.full).then_some((name, bytes)));
                    return Some(DiskDone::Written { name, succeeded: !self.full });
                }
                DiskOp::Read { .. } => unreachable!("reads have their own queue"),
            }
        }
    }
}

struct Sim {
    config: Config,
    scheduler: Scheduler,
    device: Device,
    disk: Disk,
    now: Duration,
    clients: BTreeMap<RequestId, Transcript>,
    /// Messages to other workers. `None` closes the link.
    outbox: VecDeque<(PeerId, Option<(Message, Bytes)>)>,
}

impl Sim {
    fn new(layout: Layout, config: Config) -> Self {
        Self {
            config,
            scheduler: Scheduler::new(layout.clone(), &config),
            device: Device::new(layout),
            disk: Disk::default(),
            now: Duration::ZERO,
            clients: BTreeMap::new(),
            outbox: VecDeque::new(),
        }
    }

    fn try_send(&mut self, request: Request) -> Result<RequestId, Ending> {
        self.try_send_via(request, None)
    }

    fn try_send_via(
        &mut self,
        request: Request,
        prefill: Option<PeerId>,
    ) -> Result<RequestId, Ending> {
        let sequence = Sequence::new(request.clone(), &self.device.layout, &model::compile)?;
        let id = self.scheduler.try_admit(self.now, sequence, prefill)?;
        self.clients.insert(id, Transcript { request, ..Transcript::default() });
        self.react();
        Ok(id)
    }

    fn send(&mut self, request: Request) -> RequestId {
        self.try_send(request).expect("the request is admitted")
    }

    /// Sends a request, and runs until it and everything else has finished.
    fn ask(&mut self, request: Request) -> &Transcript {
        let id = self.send(request);
        self.drain();
        &self.clients[&id]
    }

    fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancel(id, Ending::new(Cause::ClientGone, ""));
        self.react();
    }

    /// Lets the scheduler decide, and carries out its actions.
    fn react(&mut self) {
        self.scheduler.advance(self.now);
        while let Some(action) = self.scheduler.poll_action() {
            match action {
                Action::Submit(ticket, work) => self.device.submit(ticket, work),
                Action::ProcessLogits(logits_updates) => self.device.process_logits(logits_updates),
                Action::Disk(DiskOp::Read { id, name }) => self.disk.reads.push_back((id, name)),
                Action::Disk(change) => self.disk.changes.push_back(change),
                Action::SendToPeer(peer, message, bytes) => {
                    self.outbox.push_back((peer, Some((message, bytes))))
                }
                Action::Disconnect(peer) => self.outbox.push_back((peer, None)),
                // A job has no client.
                Action::Admitted(id) | Action::Send(id, _) if !self.clients.contains_key(&id) => {}
                Action::End(_, _, record) if record.is_remote_prefill => {}
                Action::Admitted(id) => self.clients.get_mut(&id).unwrap().admitted = true,
                Action::Send(id, event) => self.clients.get_mut(&id).unwrap().receive(event),
                Action::End(id, ending, record) => {
                    let client = self.clients.get_mut(&id).unwrap();
                    client.end(ending.cause, &self.device.layout);
                    (client.record, client.ended_at) = (*record, self.now);
                }
            }
        }
        self.scheduler.audit();
    }

    fn finish_ordered(&mut self) -> bool {
        let is_step = matches!(self.device.next_ordered(), Some(Work::Step(_)));
        let rows_before = self.device.prefill_rows;
        let Some((ticket, done)) = self.device.finish_ordered() else { return false };
        self.now += STEP_TIME * u32::from(is_step);
        self.now += ROW_TIME * (self.device.prefill_rows - rows_before) as u32;
        self.scheduler.handle_work_done(self.now, ticket, done);
        self.react();
        true
    }

    fn finish_copy(&mut self) -> bool {
        let Some((ticket, done)) = self.device.finish_copy() else { return false };
        self.scheduler.handle_work_done(self.now, ticket, done);
        self.react();
        true
    }

    fn report_disk(&mut self, done: Option<DiskDone>) -> bool {
        let Some(done) = done else { return false };
        self.scheduler.handle_disk_done(done);
        self.react();
        true
    }

    /// Finishes one piece of work, the quickest first.
    fn work(&mut self) -> bool {
        let disk = self.disk.finish_read(0).or_else(|| self.disk.finish_write());
        self.report_disk(disk) || self.finish_copy() || self.finish_ordered()
    }

    /// Lets one thing happen. False if nothing ever will.
    fn step(&mut self) -> bool {
        if self.work() {
            return true;
        }
        let Some(deadline) = self.scheduler.next_deadline() else { return false };
        self.now = deadline;
        self.react();
        true
    }

    fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        while !done(self) {
            assert!(self.step(), "nothing more will happen");
        }
    }

    /// Runs to a standstill, at which every request must have ended and every gauge be idle.
    fn drain(&mut self) {
        let events = (0..1_000_000).take_while(|_| self.step()).count();
        assert!(events < 1_000_000, "livelock");
        assert!(self.clients.values().all(|client| client.cause.is_some()), "deadlock");
        let status = self.scheduler.status();
        assert!(self.scheduler.is_idle() && self.scheduler.cache().is_quiet());
        assert_eq!((status.used_tokens, status.queued_tokens), (0, 0));
    }

    /// Stops as on SIGTERM, and starts again with only the disk.
    fn restart(&mut self) {
        self.scheduler.cancel_all(&Ending::new(Cause::ShuttingDown, ""));
        self.react();
        self.run_until(|sim| sim.scheduler.is_idle());
        self.scheduler.cache_mut().close();
        self.react();
        self.drain();
        let order = self.scheduler.cache().disk_entries().collect();
        self.reboot(order);
    }

    /// Starts again at once, without any of the work in flight.
    fn crash(&mut self) {
        self.reboot(self.disk.files.keys().copied().collect());
    }

    fn reboot(&mut self, entries: Vec<EntryName>) {
        let files = std::mem::take(&mut self.disk.files);
        *self = Self::new(self.device.layout.clone(), self.config);
        self.disk.files = files;
        self.scheduler.cache_mut().adopt_disk_entries(entries);
    }
}
