//! A burst against a prefill worker and a decode worker of four GPUs each, in virtual time. The
//! schedulers, caches and KV transfer are real; every duration is modelled.

use std::{io::Write, time::Duration};

use clap::{Args, value_parser};
use weir::internals::{
    scheduler::Limits,
    simulator::burst::{Burst, MEDIAN_PROMPT, Tally, kv_transfer_cost},
};

#[derive(Args)]
pub struct BurstFlags {
    /// Clients, each of which sends one uncached prompt after another
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..=4096))]
    clients: u32,

    /// How long the burst lasts, in virtual time
    #[arg(long, value_name = "SECONDS", default_value_t = 1800, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,

    /// A client that has had no token for this long gives up and tries again
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = value_parser!(u32).range(1..))]
    client_timeout: u32,
}

pub fn run(flags: &BurstFlags) -> anyhow::Result<()> {
    let burst = Burst {
        clients: flags.clients,
        length: Duration::from_secs(flags.seconds.into()),
        client_timeout: Duration::from_secs(flags.client_timeout.into()),
    };
    let mut out = std::io::stdout();
    writeln!(
        out,
        "Modelled, not measured. KV transfer adds {:.1}% to the TTFT of one cold prompt of {MEDIAN_PROMPT} tokens.\n",
        100.0 * kv_transfer_cost()
    )?;
    writeln!(
        out,
        "admission  completed  of saturation  refused  timed out  longest prompt  longest TTFT  longest wait  idle after"
    )?;
    for (name, limits) in [("on", Limits::USUAL), ("off", Limits::NONE)] {
        let tally = burst.run(limits);
        let Tally { completed, refused, timed_out, longest_prompt, .. } = tally;
        let (share, ttft, wait, idle) = (
            100.0 * burst.saturation(&tally),
            tally.longest_ttft.as_secs_f64(),
            tally.longest_wait_seconds,
            tally.idle_after.as_secs_f64(),
        );
        writeln!(
            out,
            "{name:9}  {completed:9}  {share:12.1}%  {refused:7}  {timed_out:9}  {longest_prompt:14}  {ttft:10.1} s  {wait:10.1} s  {idle:8.2} s"
        )?;
    }
    Ok(())
}
