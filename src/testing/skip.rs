//! The one way for a test to say that it did not run. libtest has no such verdict, and counts a test
//! that returns early as passed.

use std::{env, fmt::Display, fs::File, io::Write, thread};

/// Adds the calling test and `reason` to the file that `WEIR_SKIPS` names, which `tests/run` lists in
/// its summary. Without that variable they go to standard error, past libtest's capture.
pub fn skip(reason: impl Display) {
    let (thread, reason) = (thread::current(), reason.to_string().replace('\n', " "));
    // One write, since tests in other threads and processes share the file.
    let line = format!("SKIP {} {reason}\n", thread.name().unwrap_or("?"));
    let written = match env::var_os("WEIR_SKIPS") {
        Some(path) => {
            let file = File::options().create(true).append(true).open(path);
            file.and_then(|mut file| file.write_all(line.as_bytes()))
        }
        None => std::io::stderr().write_all(line.as_bytes()),
    };
    written.expect("a skip must be recorded");
}

/// Skips the test for want of a device, a program or data. CI provides them all, so there it fails.
pub fn lacking<T>(what: impl Display) -> Option<T> {
    assert!(env::var_os("CI").is_none(), "CI lacks {what}");
    skip(format_args!("lacks {what}"));
    None
}

pub fn or_skip<T>(needed: Result<T, impl Display>) -> Option<T> {
    needed.map_or_else(|error| lacking(format_args!("what it needs: {error}")), Some)
}
