//! Bounds on the work of making a grammar, and on what llguidance is given. It limits its own work
//! only between steps, and it recurses once for each link in a chain of rules.

/// The cost of a pattern grows with the square of its optional parts. This many take 0.1 s.
const MAX_OPERATORS: usize = 2048;

/// What begins a group or a repetition.
pub const OPERATORS: [char; 4] = ['?', '*', '{', '('];

/// Cost also grows with the properties of an object, the listed items of an array and the branches of a union.
pub const MAX_MEMBERS: usize = 1024;

/// The alternatives that the parser may hold at once: an optional member takes about four.
pub const MAX_PARSER_ITEMS: usize = 8 * MAX_MEMBERS;

/// The lexer's fuel for one mask. The first mask of a large `enum` builds a state for many a token.
pub const MASK_FUEL: u64 = 2_000_000;

/// No reply is this long, so a larger upper bound on a length or a repetition is no bound.
pub const MAX_COUNT: u32 = 1 << 30;

/// How many callers may wait for rules that are not made yet. Each holds one of tokio's 512 blocking
/// threads, even after its client has left, and every other request needs one of those too.
pub const MAX_CALLERS: usize = 256;

/// How the reason begins for a grammar that is refused only for its cost.
pub const TOO_COMPLEX: &str = "it is too complex";

/// Enough for the longest chain that fits in the API's limit on one schema. Only what is used is
/// ever backed by memory.
#[cfg(not(target_arch = "wasm32"))]
const STACK_BYTES: usize = 256 << 20;

/// Counts work in derivre's units, of which ten take about a microsecond. Once it has run out, results
/// may be cut short, so whoever began the work must [`check`](Self::check) it at the end.
#[derive(Clone, Copy)]
pub struct Fuel {
    pub limit: u64,
    pub spent: u64,
}

impl Fuel {
    pub const fn new(limit: u64) -> Self {
        Self { limit, spent: 0 }
    }

    pub fn spend(&mut self, units: usize) {
        self.spent = self.spent.saturating_add(units as u64);
    }

    /// Pays in advance for a pattern or a rule with `count` groups and repetitions.
    pub fn spend_on_operators(&mut self, count: usize) -> Result<(), String> {
        if count > MAX_OPERATORS {
            return Err(format!("it has over {MAX_OPERATORS} groups and repetitions"));
        }
        self.spend(count * count);
        self.check()
    }

    pub fn check(&self) -> Result<(), String> {
        if self.spent > self.limit { Err(TOO_COMPLEX.into()) } else { Ok(()) }
    }
}

/// Runs `work` where deep recursion cannot overflow the stack, which would abort the process.
#[cfg(not(target_arch = "wasm32"))]
pub fn on_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().name("weir-grammar".into()).stack_size(STACK_BYTES);
        let thread = thread.spawn_scoped(scope, work).map_err(|error| error.to_string())?;
        thread.join().map_err(|_| "the grammar's compiler failed".into())
    })
}

#[cfg(target_arch = "wasm32")]
pub fn on_deep_stack<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    Ok(work())
}
