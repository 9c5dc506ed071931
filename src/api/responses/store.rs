//! The recent responses, in memory, on one shelf for each key.
//!
//! A response's conversation is a chain of links, each of which is named by a hash of all that it
//! follows. Conversations that begin alike therefore share their links, whether the client names the
//! previous response or resends it, and a text is held once however many links have it.
//!
//! Beyond the bound, the fullest shelf loses the response that it used longest ago. So a key can
//! never push another below an equal share.

use std::{
    collections::{BTreeMap, HashMap},
    iter,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use blake3::Hash;
use bytes::Bytes;

use super::entry::Entry;

const MAX_BYTES: usize = 256 << 20;

/// What these take in their tables, which may be half empty.
const LINK_BYTES: usize = 256;
const ITEM_BYTES: usize = 256;
const RESPONSE_BYTES: usize = 1024;

pub struct Store {
    max_bytes: usize,
    shelves: Mutex<HashMap<String, Shelf>>,
}

/// A response, as it is given to the store.
pub struct Record {
    pub id: String,
    /// The response object, as JSON.
    pub object: Bytes,
    pub input: Vec<Arc<Entry>>,
    /// With the ids of their items.
    pub output: Vec<(String, Arc<Entry>)>,
}

impl Record {
    fn entries(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.input.iter().chain(self.output.iter().map(|(_, entry)| entry))
    }
}

#[derive(Default)]
struct Shelf {
    bytes: usize,
    entries: HashMap<Hash, Held<Arc<Entry>>>,
    links: HashMap<Hash, Held<Link>>,
    responses: HashMap<Arc<str>, Response>,
    /// For the id of each item of output, its response and its entry.
    items: HashMap<String, (Arc<str>, Hash)>,
    /// The responses, by when they were last used.
    by_use: BTreeMap<u64, Arc<str>>,
    uses: u64,
}

struct Held<T> {
    value: T,
    holders: usize,
}

#[derive(Clone, Copy)]
struct Link {
    entry: Hash,
    before: Option<Hash>,
}

struct Response {
    object: Bytes,
    last_link: Option<Hash>,
    items: Vec<String>,
    last_use: u64,
}

impl Response {
    fn bytes(&self) -> usize {
        RESPONSE_BYTES + self.object.len() + self.items.len() * ITEM_BYTES
    }
}

impl Default for Store {
    fn default() -> Self {
        Self::new(MAX_BYTES)
    }
}

impl Store {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, shelves: Mutex::default() }
    }

    /// A response that could fill the store alone is not kept, and pushes nothing out.
    pub fn insert(&self, key: &str, record: Record) {
        let bytes: usize = record.entries().map(|entry| LINK_BYTES + entry.bytes).sum();
        if bytes + record.object.len() > self.max_bytes {
            // Its id must not lead to an earlier response that had the same.
            self.remove(key, &record.id);
            return;
        }
        let mut shelves = self.shelves();
        shelves.entry(key.into()).or_default().insert(record);
        while shelves.values().map(|shelf| shelf.bytes).sum::<usize>() > self.max_bytes
            && let Some(fullest) = shelves.values_mut().max_by_key(|shelf| shelf.bytes)
            && let Some(oldest) = fullest.by_use.values().next().cloned()
        {
            fullest.remove(&oldest);
        }
        shelves.retain(|_, shelf| !shelf.responses.is_empty());
    }

    pub fn object(&self, key: &str, id: &str) -> Option<Bytes> {
        Some(self.shelves().get_mut(key)?.touch(id)?.object.clone())
    }

    /// The conversation up to the end of a response.
    pub fn history(&self, key: &str, id: &str) -> Option<Vec<Arc<Entry>>> {
        let mut shelves = self.shelves();
        let shelf = shelves.get_mut(key)?;
        let last = shelf.touch(id)?.last_link;
        let link = |hash: Hash| shelf.links[&hash].value;
        let links = iter::successors(last.map(link), |later| later.before.map(link));
        let mut entries: Vec<_> =
            links.map(|link| shelf.entries[&link.entry].value.clone()).collect();
        entries.reverse();
        Some(entries)
    }

    pub fn item(&self, key: &str, id: &str) -> Option<Arc<Entry>> {
        let mut shelves = self.shelves();
        let shelf = shelves.get_mut(key)?;
        let (response, entry) = shelf.items.get(id)?.clone();
        shelf.touch(&response);
        Some(shelf.entries[&entry].value.clone())
    }

    /// Says whether there was such a response. One that continued it keeps its own conversation.
    pub fn remove(&self, key: &str, id: &str) -> bool {
        self.shelves().get_mut(key).and_then(|shelf| shelf.remove(id)).is_some()
    }

    #[cfg(test)]
    pub fn bytes(&self) -> usize {
        self.shelves().values().map(|shelf| shelf.bytes).sum()
    }

    fn shelves(&self) -> MutexGuard<'_, HashMap<String, Shelf>> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shelf {
    fn insert(&mut self, record: Record) {
        // A client can choose the id, and so repeat it.
        self.remove(&record.id);
        let last_link = record.entries().fold(None, |last, entry| Some(self.link(last, entry)));
        self.hold(last_link);
        let Record { id, object, output, .. } = record;
        let (id, mut items) = (Arc::<str>::from(id), Vec::new());
        for (item, entry) in output {
            self.items.insert(item.clone(), (id.clone(), entry.hash));
            items.push(item);
        }
        self.uses += 1;
        let response = Response { object, last_link, items, last_use: self.uses };
        self.bytes += response.bytes();
        self.by_use.insert(self.uses, id.clone());
        self.responses.insert(id, response);
    }

    /// Finds or makes the link for `entry` after the link `before`.
    fn link(&mut self, before: Option<Hash>, entry: &Arc<Entry>) -> Hash {
        let chain = before.as_ref().map_or(&[0; blake3::OUT_LEN], Hash::as_bytes);
        let hash = blake3::keyed_hash(chain, entry.hash.as_bytes());
        if !self.links.contains_key(&hash) {
            self.hold(before);
            let held = self.entries.entry(entry.hash).or_insert_with(|| {
                self.bytes += entry.bytes;
                Held { value: entry.clone(), holders: 0 }
            });
            held.holders += 1;
            self.links.insert(hash, Held { value: Link { entry: entry.hash, before }, holders: 0 });
            self.bytes += LINK_BYTES;
        }
        hash
    }

    fn hold(&mut self, link: Option<Hash>) {
        if let Some(held) = link.and_then(|hash| self.links.get_mut(&hash)) {
            held.holders += 1;
        }
    }

    fn touch(&mut self, id: &str) -> Option<&Response> {
        let response = self.responses.get_mut(id)?;
        let id = self.by_use.remove(&response.last_use)?;
        self.uses += 1;
        response.last_use = self.uses;
        self.by_use.insert(self.uses, id);
        Some(response)
    }

    fn remove(&mut self, id: &str) -> Option<()> {
        let response = self.responses.remove(id)?;
        self.bytes -= response.bytes();
        self.by_use.remove(&response.last_use);
        response.items.iter().for_each(|item| _ = self.items.remove(item));
        let mut next = response.last_link;
        while let Some(link) = next.and_then(|hash| release(&mut self.links, &hash)) {
            let entry = release(&mut self.entries, &link.entry);
            self.bytes -= LINK_BYTES + entry.map_or(0, |entry| entry.bytes);
            next = link.before;
        }
        shrink(&mut self.entries);
        shrink(&mut self.links);
        shrink(&mut self.responses);
        shrink(&mut self.items);
        Some(())
    }
}

/// Otherwise each key's tables would stay as large as they ever were, outside the bound. The slack
/// keeps a table from growing and shrinking by turns.
fn shrink<K: Eq + std::hash::Hash, V>(table: &mut HashMap<K, V>) {
    table.shrink_to(table.len() + table.len() / 8);
}

/// Lets go of a value, and returns it if nothing else holds it.
fn release<T>(table: &mut HashMap<Hash, Held<T>>, hash: &Hash) -> Option<T> {
    let held = table.get_mut(hash)?;
    held.holders -= 1;
    if held.holders > 0 {
        return None;
    }
    table.remove(hash).map(|held| held.value)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::responses::entry::Content, text::chat::Message};

    fn said(text: impl Into<String>) -> Arc<Entry> {
        Entry::message(Message::User(text.into()))
    }

    fn record(id: &str, input: Vec<Arc<Entry>>) -> Record {
        let output = vec![(format!("msg_{id}"), said(id))];
        Record { id: id.into(), object: Bytes::new(), input, output }
    }

    fn texts(entries: &[Arc<Entry>]) -> Vec<&str> {
        let texts = entries.iter().filter_map(|entry| match &entry.content {
            Content::Message(Message::User(text)) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }

    #[test]
    fn a_long_conversation_is_held_once_and_freed_whole() {
        const TURNS: usize = 60;
        const TURN_BYTES: usize = 50_000;
        // A client that resends its history may also change its first message every time.
        for (changes_start, most) in [(false, 1.1), (true, 1.4)] {
            let (store, mut history) = (Store::default(), vec![said("start")]);
            for turn in 0..TURNS {
                if changes_start {
                    history[0] = said(format!("It is {turn} o'clock."));
                }
                history.push(said(format!("{turn:TURN_BYTES$}")));
                store.insert("", record(&turn.to_string(), history));
                history = store.history("", &turn.to_string()).unwrap();
            }
            assert_eq!(history.len(), 1 + 2 * TURNS);
            let ratio = store.bytes() as f64 / (TURNS * TURN_BYTES) as f64;
            assert!((1.0..most).contains(&ratio), "{ratio}");
            assert!((0..TURNS).all(|turn| store.remove("", &turn.to_string())));
            assert_eq!(store.bytes(), 0);
        }
    }

    #[test]
    fn a_conversation_outlives_the_responses_that_it_continued() {
        let store = Store::default();
        store.insert("", record("1", vec![said("a")]));
        for branch in ["2", "3"] {
            store.insert("", record(branch, store.history("", "1").unwrap()));
        }
        assert!(store.remove("", "1") && store.remove("", "2") && !store.remove("", "2"));
        assert_eq!(texts(&store.history("", "3").unwrap()), ["a", "1", "3"]);
        assert!(store.item("", "msg_1").is_none() && store.item("", "msg_3").is_some());
    }

    #[test]
    fn a_key_that_floods_the_store_loses_only_its_own_responses_that_it_used_least() {
        let store = Store::new(100_000);
        store.insert("quiet", record("kept", vec![said("q".repeat(30_000))]));
        store.insert("loud", record("used", Vec::new()));
        for number in 0..100 {
            store.insert("loud", record(&number.to_string(), vec![said(format!("{number:9000}"))]));
            assert!(store.bytes() <= 100_000 && store.item("loud", "msg_used").is_some());
        }
        store.insert("loud", record("huge", vec![said("h".repeat(200_000))]));
        let has = |key, id| store.object(key, id).is_some();
        assert!(has("quiet", "kept") && has("loud", "99"));
        assert!(!has("loud", "0") && !has("loud", "huge") && !has("loud", "kept"));
    }

    #[test]
    fn the_store_holds_no_room_that_it_does_not_count() {
        let store = Store::default();
        let mut roomy = String::with_capacity(1000);
        roomy.push('a');
        store.insert("", record("kept", vec![said(roomy)]));
        store
            .insert("", record("many", (0..1000).map(|number| said(number.to_string())).collect()));
        assert!(store.remove("", "many"));
        let first = store.history("", "kept").unwrap().remove(0);
        assert!(matches!(&first.content, Content::Message(Message::User(a)) if a.capacity() == 1));
        let shelf = &store.shelves()[""];
        assert!(shelf.links.capacity() < 8 && shelf.entries.capacity() < 8);
    }
}
