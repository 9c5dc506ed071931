//! Seeded mutations of a target's samples, which shrink when one fails.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::Target;

/// Where sizes and counts go wrong.
const EDGES: [u64; 12] =
    [0, 1, 3, 128, 255, 1024, 65_536, 1 << 24, 1 << 31, (1 << 32) - 1, 1 << 63, u64::MAX];

#[derive(Clone, Debug)]
enum Edit {
    FlipBit(u8),
    Insert(Vec<u8>),
    Remove(usize),
    Repeat(usize),
    Truncate,
    /// Overwrites with the first bytes of a little-endian integer.
    Integer(u64, usize),
    /// Replaces the next run of digits.
    Decimal(u64),
}

impl Edit {
    fn any() -> impl Strategy<Value = Self> {
        let edge = || select(&EDGES[..]);
        prop_oneof![
            2 => (0..8u8).prop_map(Self::FlipBit),
            1 => vec(any::<u8>(), 1..8).prop_map(Self::Insert),
            1 => (1..32usize).prop_map(Self::Remove),
            1 => (1..64usize).prop_map(Self::Repeat),
            1 => Just(Self::Truncate),
            2 => (edge(), select(&[1, 2, 4, 8][..])).prop_map(|(n, size)| Self::Integer(n, size)),
            3 => edge().prop_map(Self::Decimal),
        ]
    }

    fn apply(&self, bytes: &mut Vec<u8>, at: usize) {
        let next = |count: usize| at..bytes.len().min(at + count);
        let (range, with) = match self {
            Self::FlipBit(bit) => (next(1), bytes[next(1)].iter().map(|b| b ^ 1 << bit).collect()),
            Self::Insert(more) => (at..at, more.clone()),
            Self::Remove(count) => (next(*count), Vec::new()),
            Self::Repeat(count) => (at..at, bytes[next(*count)].to_vec()),
            Self::Truncate => (at..bytes.len(), Vec::new()),
            Self::Integer(value, size) => (next(*size), value.to_le_bytes()[..*size].to_vec()),
            Self::Decimal(value) => {
                let start = at + bytes[at..].iter().take_while(|b| !b.is_ascii_digit()).count();
                let digits = bytes[start..].iter().take_while(|b| b.is_ascii_digit()).count();
                (start..start + digits, value.to_string().into_bytes())
            }
        };
        bytes.splice(range, with);
    }
}

impl Target {
    /// Runs the samples, then `cases` mutations of them: the same ones every time.
    pub fn check_mutations(&self, cases: u32) {
        let samples = (self.samples)();
        samples.iter().for_each(|sample| (self.run)(sample));
        let mutate = |(sample, edits): (usize, Vec<(Index, Edit)>)| {
            let mut bytes = samples[sample].clone();
            for (at, edit) in edits {
                let at = at.index(bytes.len() + 1);
                edit.apply(&mut bytes, at);
            }
            bytes
        };
        let inputs = (0..samples.len(), vec((any::<Index>(), Edit::any()), 1..4)).prop_map(mutate);
        let config = Config { cases, failure_persistence: None, ..Config::default() };
        let rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
        let outcome = TestRunner::new_with_rng(config, rng).run(&inputs, |bytes| {
            (self.run)(&bytes);
            Ok(())
        });
        if let Err(proptest::test_runner::TestError::Fail(why, bytes)) = &outcome {
            panic!("{}: {why}, on b\"{}\"", self.name, bytes.escape_ascii());
        }
        outcome.unwrap();
    }
}

#[test]
#[should_panic(expected = "trusting: attempt to multiply with overflow")]
fn mutations_find_a_count_that_is_trusted() {
    let run = |bytes: &[u8]| {
        let count = str::from_utf8(bytes).ok().and_then(|text| text.parse::<u32>().ok());
        std::hint::black_box(count.map(|count| count.strict_mul(4)));
    };
    Target { name: "trusting", run, samples: || vec![b"12".to_vec()] }.check_mutations(500);
}
