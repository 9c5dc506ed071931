//! Whether a SIGHUP is to replace the workers, which costs their caches. With a keys file it is sent
//! for every new colleague, so it then replaces them only if they would come back different.

use std::{
    path::{Path, PathBuf},
    rc::Rc,
    time::SystemTime,
};

use crate::config::WorkerConfig;

type Reload = Rc<dyn Fn() -> anyhow::Result<WorkerConfig>>;

pub struct Changes {
    program: PathBuf,
    reload: Reload,
    has_keys_file: bool,
    /// What the workers were last replaced with.
    last: (Option<(SystemTime, u64)>, WorkerConfig),
}

impl Changes {
    pub fn new(program: PathBuf, config: &WorkerConfig, reload: Reload) -> Self {
        let last = (stamp(&program), config.clone());
        Self { program, reload, has_keys_file: config.http.api_keys_file.is_some(), last }
    }

    /// Call it once for each SIGHUP.
    pub fn concern_workers(&mut self) -> bool {
        if !self.has_keys_file {
            return true;
        }
        match (self.reload)().map(|config| (stamp(&self.program), config)) {
            Ok(now) if now != self.last => {
                self.last = now;
                return true;
            }
            Ok(_) => tracing::info!("the workers stay: the program and its settings are the same"),
            Err(why) => tracing::error!("the workers stay: {why:#}"),
        }
        false
    }
}

fn stamp(program: &Path) -> Option<(SystemTime, u64)> {
    let about = program.metadata().ok()?;
    Some((about.modified().ok()?, about.len()))
}
