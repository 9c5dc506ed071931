//! What is found in each tier, and what is evicted from it. Pages here hold 4 tokens.

use super::{Queue, ToyWorker, prompt, request, toy, toy_worker};
use crate::{
    executor::Layout,
    request::{CachedTokens, Request},
    scheduler::{
        Config,
        prefix_cache::{CacheConfig, WritePolicy},
    },
};

const POLICIES: [WritePolicy; 3] =
    [WritePolicy::Through, WritePolicy::Selective, WritePolicy::Back];

fn tiered(pages: u32, host_pages: u64, disk_pages: u64, write_policy: WritePolicy) -> ToyWorker {
    // With bookkeeping, a page takes 432 bytes of the host; its file takes two blocks.
    let disk_bytes = disk_pages * 8192;
    let host_bytes = (host_pages * 432 + disk_pages * 400) * 12 / 11;
    let cache = CacheConfig { host_bytes, disk_bytes, write_policy, disabled: false };
    toy_worker(
        toy::layout(pages, 4, 32),
        Config { cache, snapshot_interval_tokens: 256, ..Config::default() },
    )
}

fn device_only(pages: u32) -> ToyWorker {
    tiered(pages, 0, 0, WritePolicy::Through)
}

fn both_architectures() -> [ToyWorker; 2] {
    let stateless = Layout { snapshot_bytes: 0, snapshots: 0, ..toy::layout(256, 4, 32) };
    [device_only(256), toy_worker(stateless, Config::default())]
}

/// Sends the next turn of `conversation`, and returns how many earlier tokens it had to compute.
fn turn(sim: &mut ToyWorker, conversation: &mut Vec<u32>, new_tokens: usize, reply: u32) -> u32 {
    let earlier = conversation.len() as u32;
    conversation.extend(prompt(sim.clients.len() as u64 + 1000, new_tokens));
    let client = sim.ask(request(conversation.clone(), reply));
    *conversation = client.conversation();
    earlier - client.cached().total()
}

/// Fills the device with other prompts, each of which comes back.
fn displace(sim: &mut ToyWorker) {
    for topic in 0..6 {
        let other = request(prompt(sim.clients.len() as u64 + 500 + topic, 100), 1);
        (0..2).for_each(|_| _ = sim.ask(other.clone()));
    }
}

#[test]
fn a_hit_in_each_tier_restores_the_state_at_every_length() {
    for (length, policy) in (13..=21).flat_map(|length| POLICIES.map(|policy| (length, policy))) {
        let mut sim = tiered(32, 400, 400, policy);
        let tokens = (length as u32 - 1) / 4 * 4;
        let ask = |sim: &mut ToyWorker| sim.ask(request(prompt(0, length), 6)).cached();
        let none = CachedTokens::default();
        assert_eq!(ask(&mut sim), none);
        assert_eq!(ask(&mut sim), CachedTokens { device: tokens, ..none });
        displace(&mut sim);
        assert_eq!(ask(&mut sim), CachedTokens { host: tokens, ..none }, "{policy:?}");
        sim.restart();
        assert_eq!(ask(&mut sim), CachedTokens { storage: tokens, ..none }, "{policy:?}");
    }
}

#[test]
fn a_next_turn_recomputes_at_most_a_page_also_when_the_reply_is_dropped() {
    for mut sim in both_architectures() {
        let mut conversation = Vec::new();
        for index in 0..32 {
            let (new_tokens, reply) = (1 + index % 7, 1 + index as u32 % 11);
            assert!(turn(&mut sim, &mut conversation, new_tokens, reply) <= 4, "turn {index}");
            if index % 3 == 0 {
                // A chat format drops the reasoning and the prompt's last token, which opened it.
                conversation.truncate(conversation.len() - reply as usize - 1);
            }
        }
    }
}

#[test]
fn a_next_turn_sent_the_moment_the_reply_ends_finds_the_whole_reply() {
    let mut sim = device_only(64);
    let solo = toy::solo(&request(prompt(0, 5), 40), &sim.executor.layout);
    let first = Request { stop_tokens: vec![solo.tokens[15].id], ..request(prompt(0, 5), 40) };
    let first = sim.send(first);
    sim.run_until(|sim| sim.clients[&first].cause.is_some());
    assert!(!sim.scheduler.is_idle(), "a row past the stop is still in flight");
    let next = [sim.clients[&first].conversation(), prompt(1, 5)].concat();
    assert_eq!(sim.ask(request(next, 1)).cached().device, 20);
}

#[test]
fn concurrent_requests_compute_a_common_prefix_at_most_twice() {
    for stagger in [0, 1, 3, 8, 12] {
        for mut sim in both_architectures() {
            for topic in 1..=12 {
                sim.send(request([prompt(0, 200), prompt(topic, 60)].concat(), 3));
                (0..stagger).for_each(|_| _ = sim.step());
            }
            sim.drain();
            let times = (sim.executor.prefill_rows - 12 * 60).div_ceil(200);
            assert!(times <= if stagger == 0 { 1 } else { 2 }, "{times} times at {stagger}");
        }
    }
}

#[test]
fn salts_a_flush_and_a_disabled_cache_prevent_hits() {
    let mut sim = tiered(32, 100, 100, WritePolicy::Through);
    let ask = |sim: &mut ToyWorker, salt: &str| {
        sim.ask(Request { cache_salt: salt.into(), ..request(prompt(0, 21), 1) }).cached().total()
    };
    assert_eq!(["a", "b", "", "a"].map(|salt| ask(&mut sim, salt)), [0, 0, 0, 20]);
    sim.scheduler.cache_mut().flush();
    sim.react();
    sim.drain();
    assert!(sim.disk.files.is_empty());
    assert_eq!(ask(&mut sim, "a"), 0);

    let cache = CacheConfig { disabled: true, ..CacheConfig::default() };
    let mut sim = toy_worker(toy::layout(32, 4, 32), Config { cache, ..Config::default() });
    assert_eq!(["a", "a"].map(|salt| ask(&mut sim, salt)), [0, 0]);
}

#[test]
fn huge_one_off_prompts_do_not_push_out_a_returning_conversation() {
    // On the device alone, and with prompts that take the whole device and overflow the host.
    let mut cases = vec![(device_only(210), 600)];
    cases.extend(POLICIES.map(|policy| (tiered(160, 100, 0, policy), 630)));
    for (mut sim, huge) in cases {
        let system = prompt(0, 16);
        let mut conversation = [system.clone(), prompt(1, 170)].concat();
        (0..2).for_each(|_| _ = turn(&mut sim, &mut conversation, 5, 5));
        for topic in 2..5 {
            sim.ask(request([system.clone(), prompt(topic, huge - 16)].concat(), 1));
        }
        assert!(turn(&mut sim, &mut conversation, 5, 5) <= 4, "{:?}", sim.config.cache);
    }
}

#[test]
fn agents_whose_working_set_is_five_times_the_device_hit_almost_everything() {
    for policy in [WritePolicy::Through, WritePolicy::Back] {
        let mut sim = tiered(64, 400, 0, policy);
        let mut agents: Vec<_> = (0..10).map(|topic| prompt(topic, 60)).collect();
        for round in 0..8 {
            for conversation in &mut agents {
                let recomputed = turn(&mut sim, conversation, 5, 3);
                assert!(round == 0 || recomputed <= 4, "{policy:?} in round {round}");
            }
        }
    }
}

#[test]
fn new_conversations_find_room_in_a_host_full_of_finished_ones() {
    let mut sim = tiered(64, 520, 0, WritePolicy::Through);
    let mut agents = vec![Vec::new(); 10];
    let (mut seen, mut missed) = (0, 0);
    for round in 0..60 {
        for (seat, conversation) in agents.iter_mut().enumerate() {
            if (round + seat) % 6 == 0 {
                conversation.clear();
            }
            seen += conversation.len() as u32;
            let new_tokens = if conversation.is_empty() { 100 } else { 5 };
            missed += turn(&mut sim, conversation, new_tokens, 3).saturating_sub(4);
        }
    }
    assert!(missed < seen / 50, "{missed} of {seen} tokens were missed");
}

#[test]
fn a_burst_of_host_hits_is_copied_a_little_at_a_time_while_steps_go_on() {
    let mut sim = tiered(200, 600, 0, WritePolicy::Through);
    (0..8).for_each(|topic| _ = sim.ask(request(prompt(topic, 241), 1)));
    let decoding = sim.send(request(prompt(20, 2), 12));
    let hits = [0, 1, 2].map(|topic| sim.send(request(prompt(topic, 241), 1)));
    while sim.run(Queue::Ordered) {}
    assert_eq!(sim.clients[&decoding].tokens.len(), 12, "decoding waited for the copies");
    assert!(sim.executor.parts_in_transit() < 180, "{}", sim.executor.parts_in_transit());
    sim.drain();
    assert!(hits.iter().all(|id| sim.clients[id].cached().total() == 240));
}

#[test]
fn a_lost_disk_entry_shortens_the_hit_to_the_last_snapshot_before_it() {
    let mut sim = tiered(128, 200, 200, WritePolicy::Through);
    sim.ask(request(prompt(0, 401), 1));
    sim.restart();
    let entries: Vec<_> = sim.scheduler.cache().disk_entries().collect();
    // The coldest entries are the prompt's last.
    sim.disk.files.remove(&entries[10]);
    let cached = sim.ask(request(prompt(0, 401), 1)).cached();
    assert_eq!(cached, CachedTokens { storage: 256, ..CachedTokens::default() });
}

#[test]
fn a_slow_disk_costs_one_timeout_and_is_used_again_later() {
    let mut sim = tiered(32, 200, 200, WritePolicy::Through);
    (0..3).for_each(|topic| _ = sim.ask(request(prompt(topic, 41), 1)));
    sim.restart();
    sim.disk.hung = true;
    for topic in 0..2 {
        assert_eq!(sim.ask(request(prompt(topic, 41), 1)).cached().total(), 0);
    }
    assert_eq!(sim.now.as_secs(), 2);
    sim.disk.hung = false;
    sim.now += std::time::Duration::from_secs(10);
    assert_eq!(sim.ask(request(prompt(2, 41), 1)).cached().storage, 40);
}

#[test]
fn a_full_disk_stops_writing_but_not_serving() {
    let mut sim = tiered(32, 400, 400, WritePolicy::Through);
    sim.disk.full = true;
    sim.ask(request(prompt(0, 41), 1));
    sim.ask(request(prompt(0, 41), 1));
    displace(&mut sim);
    assert_eq!(sim.ask(request(prompt(0, 41), 1)).cached().host, 40);
    sim.disk.full = false;
    sim.restart();
    assert_eq!(sim.ask(request(prompt(0, 41), 1)).cached().storage, 40);
}

#[test]
fn stopping_saves_a_device_that_is_larger_than_the_host() {
    let mut sim = tiered(128, 12, 200, WritePolicy::Back);
    sim.ask(request(prompt(0, 401), 1));
    assert!(sim.disk.files.is_empty());
    sim.restart();
    assert_eq!(sim.ask(request(prompt(0, 401), 1)).cached().storage, 400);
}
