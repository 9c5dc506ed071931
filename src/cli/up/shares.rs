//! How one host's GPUs and memory are divided between the two workers: arithmetic only.

use crate::cli::settings::Settings;

/// Budgets that `weir up` takes as the sum for both workers.
const TOTALS: [&str; 2] = ["hicache-size", "hicache-storage-size"];
const MAX_RANKS: u32 = 8;

/// The devices that there are to divide.
#[derive(Clone, Copy)]
pub struct Devices {
    /// 0 unless the backend is CUDA.
    pub gpus: u32,
    /// Whether the model can be spread over several.
    pub shards: bool,
}

/// The flags that give each worker its share: the prefill worker's, then the decode worker's.
pub fn divide(settings: &Settings, devices: Devices) -> [Vec<String>; 2] {
    let number = |name| settings.get(name).and_then(|setting| setting.value.as_f64());
    let first = number("base-gpu-id").unwrap_or(0.0) as u32;
    let gpus = devices.gpus.saturating_sub(first);
    let chosen = settings.get("tp-size").filter(|setting| setting.origin.is_some());
    let ranks = match chosen.and_then(|setting| setting.value.as_u64()) {
        Some(ranks) => ranks as u32,
        None if devices.shards && gpus >= 2 => (1 << (gpus / 2).ilog2()).min(MAX_RANKS),
        None => 1,
    };
    let apart = gpus >= 2 * ranks;
    let halved = TOTALS.into_iter().chain((!apart).then_some("mem-fraction-static"));
    let halves = halved.filter_map(|name| Some(format!("--{name}={}", number(name)? / 2.0)));
    [first, if apart { first + ranks } else { first }].map(|gpu| {
        let place = [format!("--tp-size={ranks}"), format!("--base-gpu-id={gpu}")];
        place.into_iter().chain(halves.clone()).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::parser;

    fn shares(flags: &str, gpus: u32, shards: bool) -> [String; 2] {
        let line = format!("weir up --model-path m --mem-fraction-static 0.9 {flags}");
        let args = line.split_whitespace().map(Into::into).collect();
        let (_, settings) = Settings::parse(parser(), args).unwrap();
        let shares = divide(&settings, Devices { gpus, shards });
        shares.map(|flags| flags.join(" ").replace(" --hicache-size=0", ""))
    }

    #[test]
    fn gpus_are_divided_when_there_are_enough_and_memory_when_there_are_not() {
        let apart = |ranks, gpus: [u32; 2], rest| {
            gpus.map(|gpu| format!("--tp-size={ranks} --base-gpu-id={gpu}{rest}"))
        };
        assert_eq!(
            shares("--hicache-size 300GB", 8, true),
            apart(4, [0, 4], " --hicache-size=150")
        );
        assert_eq!(shares("--base-gpu-id 1", 8, true), apart(2, [1, 3], ""));
        assert_eq!(shares("--tp 2", 8, true), apart(2, [0, 2], ""));
        assert_eq!(shares("", 8, false), apart(1, [0, 1], ""));
        assert_eq!(shares("--tp 4", 4, true), apart(4, [0, 0], " --mem-fraction-static=0.45"));
        assert_eq!(shares("", 1, true), apart(1, [0, 0], " --mem-fraction-static=0.45"));
    }
}
