//! A fuzz target for the KV transfer: a peer that says anything, at any moment.

use std::{collections::VecDeque, time::Duration};

use crate::{
    executor::{Done, Input, Layout, Output, Part, Ticket, Work},
    fuzz::Target,
    request::{Cause, Ending, Request, Token},
    scheduler::{
        Action, Config, RequestId, Scheduler, Sequence,
        kv_transfer::protocol::{Message, Opening, PeerId, Piece, RemotePrefillId, Terms},
    },
};

const LAYOUT: Layout = Layout {
    page_tokens: 4,
    pages: 8,
    slots: 2,
    snapshots: 3,
    page_bytes: 1,
    snapshot_bytes: 2,
    slot_bytes: 3,
    context_tokens: 32,
    vocab: 2,
    step_rows: 6,
    step_outputs: 2,
    decode_rows: 1,
    fingerprint: [0; 32],
    former_fingerprint: None,
};

// The kinds of move.
const ASK: u8 = 0;
const OPEN: u8 = 1;
const ACCEPTED: u8 = 2;
const START: u8 = 3;
const FETCH: u8 = 4;
const PAGE: u8 = 5;
const SNAPSHOT: u8 = 6;
const LAST: u8 = 7;
const TAKEN: u8 = 8;
const END: u8 = 9;
const WAIT: u8 = 10;

/// Each four bytes are one move: see [`Worker::play`]. Memory always has one owner, only bytes of
/// the right size reach the device, and the worker's own requests finish whatever the peer does.
pub const KV_TRANSFER: Target = Target {
    name: "hand-off",
    run: |bytes| {
        let mut worker = Worker::new();
        bytes.as_chunks().0.iter().for_each(|&play| worker.play(play));
        worker.scheduler.handle_peer_lost(worker.peer, "it has had its say");
        worker.finish_work(usize::MAX);
        assert!(worker.scheduler.is_idle() && worker.unfinished.is_empty());
        assert_eq!(worker.scheduler.status().used_tokens, 0);
    },
    samples: || {
        let owns = [[ASK, 1, 10, 0], [ACCEPTED, 1, 0, 0], [PAGE, 1, 0, 1], [PAGE, 1, 1, 0]];
        let owns_on = [[SNAPSHOT, 1, 2, 1], [PAGE, 1, 2, 0], [LAST, 1, 3, 2], [WAIT, 0, 0, 7]];
        let lends = [[ASK, 2, 19, 0], [ACCEPTED, 2, 0, 1], [FETCH, 2, 0, 2], [TAKEN, 0, 2, 7]];
        let fetches = [[OPEN, 3, 14, 0], [START, 3, 1, 0], [PAGE, 3, 0, 0], [SNAPSHOT, 3, 1, 0]];
        let computes = [[LAST, 3, 0, 7], [WAIT, 0, 1, 7], [END, 3, 2, 1], [OPEN, 2, 9, 0]];
        [&[owns, owns_on, lends][..], &[fetches, computes, owns]]
            .map(|plays| plays.concat().concat())
            .into()
    },
};

struct Worker {
    scheduler: Scheduler,
    now: Duration,
    work: VecDeque<(Ticket, Work)>,
    unfinished: Vec<RequestId>,
    /// The latest. One that is hung up on dials again.
    peer: PeerId,
    is_linked: bool,
}

impl Worker {
    fn new() -> Self {
        let (scheduler, work) = (Scheduler::new(LAYOUT, &Config::default()), VecDeque::new());
        Self {
            scheduler,
            now: Duration::ZERO,
            work,
            unfinished: Vec::new(),
            peer: PeerId(0),
            is_linked: false,
        }
    }

    /// What happens, to which job, with what number, and how much work finishes after it.
    fn play(&mut self, [kind, job, number, work]: [u8; 4]) {
        if !std::mem::replace(&mut self.is_linked, true) {
            self.peer.0 += 1;
            self.scheduler.handle_peer_connected(self.peer, String::new());
            self.hear(Message::Hello(Terms::of(&LAYOUT)), 0);
        }
        let (job, number) = (RemotePrefillId((job % 4).into()), u32::from(number % 40));
        match kind % (WAIT + 1) {
            ASK => self.ask(number as usize),
            OPEN => {
                let (name, cache_salt) = Default::default();
                let opening = Opening { name, cache_salt, priority: 0, client: 0 };
                self.hear(Message::Open(job, opening), 4 * u64::from(number));
            }
            ACCEPTED => self.hear(Message::Accepted(job), 0),
            START => self.hear(Message::Start { job, pages: number }, 0),
            FETCH => self.hear(Message::Fetch { job, first_page: number }, 0),
            PAGE => self.hear(Message::Piece(job, Piece::Page(number)), LAYOUT.page_bytes),
            SNAPSHOT => {
                self.hear(Message::Piece(job, Piece::Snapshot(number)), LAYOUT.snapshot_bytes);
            }
            LAST => self.hear(Message::Piece(job, Piece::Last), number.into()),
            TAKEN => self.hear(Message::Taken { bytes: number.into() }, 0),
            END => {
                let cause = Cause::ALL[number as usize % Cause::ALL.len()];
                self.hear(Message::End(job, Ending::new(cause, "")), 0);
            }
            _ => self.now += Duration::from_secs((10 * number).into()),
        }
        self.finish_work((work % 8).into());
    }

    fn ask(&mut self, tokens: usize) {
        let request = Request { prompt: vec![0; tokens], max_new_tokens: 3, ..Request::default() };
        if let Ok(sequence) = Sequence::new(request, &LAYOUT, &|_| unreachable!("no grammar")) {
            self.unfinished
                .push(self.scheduler.try_admit(self.now, sequence, Some(self.peer)).unwrap());
        }
    }

    fn hear(&mut self, message: Message, payload_bytes: u64) {
        self.scheduler.handle_peer_message(
            self.now,
            self.peer,
            message,
            vec![0; payload_bytes as usize],
        );
    }

    fn finish_work(&mut self, most: usize) {
        self.act();
        for _ in 0..most {
            let Some((ticket, work)) = self.work.pop_front() else { return };
            self.scheduler.handle_work_done(self.now, ticket, result_of(work));
            self.act();
        }
    }

    fn act(&mut self) {
        self.scheduler.advance(self.now);
        while let Some(action) = self.scheduler.poll_action() {
            match action {
                Action::Submit(ticket, work) => self.work.push_back((ticket, work)),
                Action::Disconnect(_) => self.is_linked = false,
                Action::End(id, ending, record) if !record.is_remote_prefill => {
                    assert!(matches!(ending.cause, Cause::Length | Cause::Overloaded));
                    let index = self.unfinished.iter().position(|&other| other == id);
                    self.unfinished.remove(index.expect("a request ends once"));
                }
                _ => {}
            }
        }
        self.scheduler.audit();
    }
}

fn result_of(work: Work) -> Done {
    let size = |part: Part| LAYOUT.bytes_of(part) as usize;
    let output = |input| {
        let samples = !matches!(input, Input::Known { sample: false, .. });
        Output { tokens: vec![Token::default(); samples.into()], ..Output::default() }
    };
    match work {
        Work::Step(step) => {
            Done::Step(step.sequences.into_iter().map(|s| output(s.input)).collect())
        }
        Work::Export(parts) => {
            Done::Exported(parts.into_iter().map(|p| vec![0; size(p)]).collect())
        }
        Work::Import(parts) => {
            assert!(parts.iter().all(|(part, bytes)| bytes.len() == size(*part)));
            Done::Moved
        }
        Work::Snapshot { .. } | Work::Restore { .. } => Done::Moved,
    }
}

#[test]
fn nothing_that_a_peer_says_harms_the_workers_own_requests() {
    KV_TRANSFER.check_mutations(2000);
    // Mutations stay near a sound conversation, and these do not.
    for mut random in (0..500).map(fastrand::Rng::with_seed) {
        let mut play =
            |_| [random.u8(..), random.u8(..), random.u8(..5) * random.u8(1..3), random.u8(..3)];
        (KV_TRANSFER.run)(&(0..60).flat_map(&mut play).collect::<Vec<_>>());
    }
}
