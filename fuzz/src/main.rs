//! libFuzzer over the target that `WEIR_FUZZ_TARGET` names. Start it through `fuzz/run`.
//!
//! Without that variable it writes every target's samples to `corpus/NAME`, and prints the names.

#![no_main]

use std::sync::OnceLock;
use std::{env, fs, io, process};

use weir::{fuzz::Target, fuzz_targets::TARGETS};

static TARGET: OnceLock<&Target> = OnceLock::new();

fn choose() -> &'static Target {
    let Ok(name) = env::var("WEIR_FUZZ_TARGET") else {
        TARGETS.iter().try_for_each(write_samples).expect("cannot write the samples");
        process::exit(0);
    };
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!("there is no target {name}");
        process::exit(2);
    })
}

fn write_samples(target: &Target) -> io::Result<()> {
    println!("{}", target.name);
    let folder = format!("corpus/{}", target.name);
    fs::create_dir_all(&folder)?;
    let mut samples = (target.samples)().into_iter().enumerate();
    samples.try_for_each(|(index, sample)| fs::write(format!("{folder}/sample-{index}"), sample))
}

libfuzzer_sys::fuzz_target!(
    init: {
        TARGET.get_or_init(choose);
    },
    |bytes: &[u8]| (TARGET.wait().run)(bytes)
);
