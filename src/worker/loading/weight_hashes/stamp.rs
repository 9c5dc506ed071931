//! What a file system says about a file that changes whenever its bytes do.

use std::fs::Metadata;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// More than a tick of the kernel's clock, and than one of a file system that keeps whole seconds.
const FINE_TICK: Duration = Duration::from_millis(50);
const COARSE_TICK: Duration = Duration::from_secs(3);

/// The times are since 1970. No program can set `ctime`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    pub mtime: Duration,
    pub ctime: Duration,
}

impl Stamp {
    /// `None` if the file system keeps no such times.
    #[cfg(unix)]
    pub fn of(about: &Metadata) -> Option<Self> {
        use std::os::unix::fs::MetadataExt;
        let time = |seconds: i64, nanos: i64| {
            Some(Duration::new(seconds.try_into().ok()?, nanos.try_into().ok()?))
        };
        Some(Self {
            device: about.dev(),
            inode: about.ino(),
            size: about.len(),
            mtime: time(about.mtime(), about.mtime_nsec())?,
            ctime: time(about.ctime(), about.ctime_nsec()).filter(|time| !time.is_zero())?,
        })
    }

    #[cfg(not(unix))]
    pub fn of(_: &Metadata) -> Option<Self> {
        None
    }

    pub fn written(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.mtime
    }

    pub fn changed(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.ctime
    }

    /// Whether any write from `now` on gives another stamp. One in the tick of the last does not.
    pub fn is_settled(&self, now: SystemTime) -> bool {
        // exFAT counts in hundredths of a second at best.
        let is_coarse = self.ctime.subsec_nanos().is_multiple_of(10_000_000);
        let tick = if is_coarse { COARSE_TICK } else { FINE_TICK };
        now.duration_since(self.changed()).is_ok_and(|age| age > tick)
    }
}
