//! A split deployment in virtual time. The schedulers, caches, KV transfer and measuring are the real
//! ones, over the toy device. The router, the supervisor and the link are modelled here.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use crate::{
    executor::{Input, Layout, Work},
    request::{self, Cause, Ending, Health, Request},
    scheduler::{
        Action, Config, RequestId, Scheduler, Sequence,
        kv_transfer::protocol::{Message, PeerId},
        prefix_cache::Bytes,
        sim::{device::Device, model},
    },
    telemetry::{meter::Meter, record::*, reuse::Reuse},
};

pub const TICK: Millis = 20;
pub const EPOCH: Millis = 1_800_000_000_000;
pub const DECODE: usize = 0;
pub const PREFILL: usize = 1;
const ROLES: [&str; 2] = ["decode", "prefill"];
const STEP_MS: Millis = 40;
/// 64 rows in 160 ms.
const ROWS_PER_TICK: Millis = 8;
const PEER_TIMEOUT: Millis = 5 * SECOND;

fn duration(millis: Millis) -> Duration {
    Duration::from_millis(millis as u64)
}

/// One run's recorder.
struct Log {
    run: Run,
    meter: Meter,
    started: Millis,
    ahead_ms: Millis,
}

impl Log {
    fn start(role: &str, now: Millis, ahead_ms: Millis, capacity: Capacity) -> Self {
        let (run, instance) = (format!("{role}{now}"), format!("{role}-host"));
        let process = Process { run, instance, role: role.into(), ..Process::default() };
        let mut log = Self { run: Run::default(), meter: Meter::default(), started: now, ahead_ms };
        log.meter.state.health = Some(Health::Ready);
        log.note(now, Event::Start(Box::new(process)));
        log.note(now, Event::Ready(Box::new(capacity)));
        log
    }

    fn note(&mut self, now: Millis, event: Event) {
        self.run.add(Entry { at: EPOCH + now + self.ahead_ms, event });
    }

    fn end(&mut self, now: Millis, ending: &Ending, request: Passage) {
        let ended = Ended::new(ending, request);
        self.meter.ended(&ended);
        self.note(now, Event::Ended(Box::new(ended)));
    }

    fn sample(&mut self, now: Millis) {
        let (sample, _) = self.meter.sample(duration(now - self.started));
        self.note(now, Event::Sample(Box::new(sample)));
    }
}

struct Worker {
    scheduler: Scheduler,
    device: Device,
    log: Log,
    reuse: Reuse,
    /// When the running step will end.
    step_due: Option<Millis>,
    /// The clients' numbers for its requests.
    owned: BTreeMap<RequestId, u64>,
}

/// A request, as the router holds it.
struct Flight {
    request: Request,
    passage: Passage,
    arrived: Millis,
    place: Option<(usize, RequestId)>,
    is_admitted: bool,
}

struct Wire {
    id: PeerId,
    /// By the worker that they are for.
    frames: [VecDeque<(Message, Bytes)>; 2],
    moved_at: Millis,
}

pub struct Cluster {
    pub now: Millis,
    layout: Layout,
    config: Config,
    clocks: [Millis; 2],
    router: Log,
    workers: [Option<Worker>; 2],
    finished_runs: Vec<Run>,
    flights: BTreeMap<u64, Flight>,
    wire: Option<Wire>,
    /// For the clients: requests that have ended, with their output.
    pub replies: Vec<(u64, Vec<u32>)>,
    pub is_hung: [bool; 2],
    pub is_link_stalled: bool,
}

impl Cluster {
    /// `clocks` are how far each worker's is ahead of the router's.
    pub fn new(layout: Layout, config: Config, clocks: [Millis; 2]) -> Self {
        let mut cluster = Self {
            now: 0,
            layout,
            config,
            clocks,
            router: Log::start(ROUTER, 0, 0, Capacity::default()),
            workers: [None, None],
            finished_runs: Vec::new(),
            flights: BTreeMap::new(),
            wire: None,
            replies: Vec::new(),
            is_hung: [false; 2],
            is_link_stalled: false,
        };
        [DECODE, PREFILL].into_iter().for_each(|worker| cluster.restart(worker));
        cluster
    }

    pub fn restart(&mut self, index: usize) {
        if self.workers[index].is_some() {
            return;
        }
        let (capacity, ahead_ms) = (Capacity::of(&self.layout, Vec::new()), self.clocks[index]);
        let log = Log::start(ROLES[index], self.now, ahead_ms, capacity.clone());
        let run = log.run.process.run.clone();
        self.note_link(index, LinkChange::Joined, &run);
        self.router.note(self.now, Event::Clock(Clock { run, ahead_ms, error_ms: 1 }));
        self.is_hung[index] = false;
        self.workers[index] = Some(Worker {
            scheduler: Scheduler::new(self.layout.clone(), &self.config),
            device: Device::new(self.layout.clone()),
            log,
            reuse: Reuse::new(capacity, 0),
            step_due: None,
            owned: BTreeMap::new(),
        });
    }

    fn note_link(&mut self, index: usize, change: LinkChange, run: &str) {
        let link =
            Link { address: ROLES[index].into(), change, run: run.into(), ..Link::default() };
        self.router.note(self.now, Event::Link(Box::new(link)));
    }

    pub fn kill(&mut self, index: usize) {
        let Some(worker) = self.workers[index].take() else { return };
        self.note_link(index, LinkChange::Lost, &worker.log.run.process.run);
        self.finished_runs.push(worker.log.run);
        self.cut_link("the peer closed the connection");
        for number in worker.owned.into_values() {
            self.flights.get_mut(&number).unwrap().place = None;
        }
    }

    /// The device reports an error, and the process exits.
    pub fn fail_device(&mut self, index: usize) {
        let Some(worker) = &mut self.workers[index] else { return };
        let why = "rank 0 failed: CUDA_ERROR_ECC_UNCORRECTABLE".to_owned();
        let failure = Failure { kind: FailureKind::Device, why: why.clone() };
        worker.log.note(self.now, Event::Failed(failure));
        worker.log.note(self.now, Event::Stop(Stop { error: Some(why) }));
        self.kill(index);
    }

    pub fn cut_link(&mut self, why: &str) {
        if let Some(wire) = self.wire.take() {
            self.workers
                .iter_mut()
                .flatten()
                .for_each(|w| w.scheduler.handle_peer_lost(wire.id, why));
        }
    }

    pub fn send(&mut self, number: u64, prompt: Vec<u32>, max_new_tokens: u32) {
        let (id, prompt_tokens) = (number.to_string(), prompt.len() as u32);
        let passage = Passage { id: id.clone(), prompt_tokens, ..Passage::default() };
        let request = Request { id, prompt, max_new_tokens, client: number, ..Request::default() };
        let flight =
            Flight { request, passage, arrived: self.now, place: None, is_admitted: false };
        self.flights.insert(number, flight);
    }

    pub fn leave(&mut self, number: u64) {
        let ending = Ending::new(Cause::ClientGone, "");
        match self.flights.get(&number).map(|flight| flight.place) {
            Some(Some((owner, id))) => {
                self.workers[owner].as_mut().unwrap().scheduler.cancel(id, ending)
            }
            Some(None) => self.finish(number, &ending),
            None => {}
        }
    }

    fn finish(&mut self, number: u64, ending: &Ending) {
        let Flight { request, passage, arrived, is_admitted, .. } =
            self.flights.remove(&number).unwrap();
        let was_refused = !is_admitted && ending.cause == Cause::Overloaded;
        self.router.end(
            self.now,
            ending,
            Passage { total_ms: self.now - arrived, was_refused, ..passage },
        );
        self.replies.push((number, request.generated));
    }

    fn dial(&mut self) -> Option<PeerId> {
        let [Some(decode), Some(prefill)] = &mut self.workers else { return None };
        let wire = self.wire.get_or_insert_with(|| {
            let id = PeerId(self.now as u64);
            decode.scheduler.handle_peer_connected(id, "prefill".into());
            prefill.scheduler.handle_peer_connected(id, "decode".into());
            Wire { id, frames: Default::default(), moved_at: self.now }
        });
        Some(wire.id)
    }

    /// A request that has lost its worker waits out refusals, trying twice a second.
    fn place(&mut self, number: u64) {
        let Some(owner) = self.workers.iter().position(Option::is_some) else { return };
        if self.flights[&number].is_admitted && self.now % 500 != 0 {
            return;
        }
        let (peer, now) = (self.dial(), self.now);
        let (worker, flight) =
            (self.workers[owner].as_mut().unwrap(), self.flights.get_mut(&number).unwrap());
        let sequence =
            Sequence::new(flight.request.clone(), &self.layout, &model::compile).unwrap();
        match worker.scheduler.try_admit(duration(now), sequence, peer) {
            Ok(id) => {
                worker.owned.insert(id, number);
                flight.place = Some((owner, id));
            }
            Err(refusal) => {
                worker.log.end(
                    now,
                    &refusal,
                    Passage { was_refused: true, ..flight.passage.clone() },
                );
                self.refuse(number, &refusal);
            }
        }
    }

    fn refuse(&mut self, number: u64, refusal: &Ending) {
        match self.flights.get_mut(&number).unwrap() {
            flight if flight.is_admitted => flight.place = None,
            _ => self.finish(number, refusal),
        }
    }

    pub fn tick(&mut self) {
        self.now += TICK;
        let unplaced = self.flights.iter().filter(|(_, flight)| flight.place.is_none());
        unplaced
            .map(|(&number, _)| number)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|n| self.place(n));
        for index in [DECODE, PREFILL] {
            self.receive(index);
            while self.react(index) | self.work(index) {}
        }
        if self.wire.as_ref().is_some_and(|wire| self.now - wire.moved_at > PEER_TIMEOUT) {
            self.cut_link("the peer has been silent for 5s");
        }
        self.sample();
    }

    fn receive(&mut self, index: usize) {
        let (Some(wire), Some(worker), false) =
            (&mut self.wire, &mut self.workers[index], self.is_link_stalled)
        else {
            return;
        };
        wire.moved_at = self.now;
        for (message, bytes) in wire.frames[index].drain(..) {
            worker.scheduler.handle_peer_message(
                duration(self.now),
                wire.id,
                message,
                bytes.to_vec(),
            );
        }
    }

    /// Finishes one piece of work, if one is due.
    fn work(&mut self, index: usize) -> bool {
        let Some(worker) = self.workers[index].as_mut().filter(|_| !self.is_hung[index]) else {
            return false;
        };
        let finished = worker.device.finish_copy().or_else(|| {
            let work = worker.device.next_ordered()?;
            let due = *worker.step_due.get_or_insert_with(|| self.now + time_for(work));
            worker.step_due.take_if(|_| due <= self.now)?;
            worker.device.finish_ordered()
        });
        let Some((ticket, done)) = finished else { return false };
        worker.log.meter.finished(duration(self.now - worker.log.started), ticket, &done);
        worker.scheduler.handle_work_done(duration(self.now), ticket, done);
        true
    }

    fn react(&mut self, index: usize) -> bool {
        let Some(worker) = &mut self.workers[index] else { return false };
        worker.scheduler.advance(duration(self.now));
        let actions: Vec<_> = std::iter::from_fn(|| worker.scheduler.poll_action()).collect();
        let has_acted = !actions.is_empty();
        actions.into_iter().for_each(|action| self.act(index, action));
        has_acted
    }

    fn act(&mut self, index: usize, action: Action) {
        let (worker, now) = (self.workers[index].as_mut().unwrap(), self.now);
        match action {
            Action::Submit(ticket, work) => {
                worker.log.meter.submitted(duration(now - worker.log.started), ticket, &work);
                worker.device.submit(ticket, work);
            }
            Action::SendToPeer(peer, message, bytes) => {
                if let Some(wire) = self.wire.as_mut().filter(|wire| wire.id == peer) {
                    wire.frames[1 - index].push_back((message, bytes));
                }
            }
            Action::Disconnect(peer) if self.wire.as_ref().is_some_and(|wire| wire.id == peer) => {
                self.cut_link("the peer closed the connection");
            }
            Action::Admitted(id) if worker.owned.contains_key(&id) => {
                self.flights.get_mut(&worker.owned[&id]).unwrap().is_admitted = true;
            }
            Action::Send(id, request::Event::Token(token)) => {
                let flight = self.flights.get_mut(&worker.owned[&id]).unwrap();
                flight.request.generated.push(token.id);
                flight.passage.first_token_ms.get_or_insert(now - flight.arrived);
            }
            Action::End(id, ending, record) => {
                let mut passage = Passage::of(&record, duration(now));
                passage.was_refused = ending.cause == Cause::Overloaded;
                worker.reuse.visit(now, &mut passage, &record.keys);
                worker.log.end(now, &ending, passage);
                match worker.owned.remove(&id) {
                    Some(number) if ending.cause == Cause::Overloaded => {
                        self.refuse(number, &ending)
                    }
                    Some(number) => self.finish(number, &ending),
                    None => {}
                }
            }
            _ => {}
        }
    }

    /// Each process has its own phase.
    fn sample(&mut self) {
        for (phase, worker) in [300, 700].into_iter().zip(&mut self.workers) {
            if let Some(worker) = worker.as_mut().filter(|_| self.now % SECOND == phase) {
                let (gauges, totals) = worker.scheduler.gauges();
                worker.log.meter.show(duration(self.now - worker.log.started), gauges, totals);
                worker.log.sample(self.now);
            }
        }
        if self.now % SECOND == 0 {
            let state = &mut self.router.meter.state;
            (state.workers, state.fit_workers) = (2, self.workers.iter().flatten().count() as u32);
            state.health =
                Some(if state.fit_workers == 0 { Health::Failed } else { Health::Ready });
            self.router.sample(self.now);
        }
    }

    pub fn runs(&self) -> Vec<Run> {
        let running = self.workers.iter().flatten().map(|worker| &worker.log.run);
        self.finished_runs.iter().chain(running).chain([&self.router.run]).cloned().collect()
    }
}

fn time_for(work: &Work) -> Millis {
    let Work::Step(step) = work else { return 0 };
    let rows = step.sequences.iter().map(|sequence| match &sequence.input {
        Input::Known { tokens, .. } => tokens.len() as Millis,
        _ => 0,
    });
    STEP_MS + rows.sum::<Millis>() / ROWS_PER_TICK * TICK
}
