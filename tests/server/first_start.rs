//! The first start on a host with NVIDIA GPUs: what is refused before the weights are downloaded,
//! how NCCL is set up, and the watchdog of start-up.

use std::{
    env, fs,
    os::unix::{fs::symlink, net::UnixDatagram},
    path::PathBuf,
    process::Command,
};

use tempfile::TempDir;

use crate::harness::{SMALL, Server, assert_fails_in_one_line, run, tiny_v4, weir};

/// What the hub's client says when it is asked for the weights, which is as far as a start gets here.
const REACHES_THE_DOWNLOAD: &str = "not cached in full";

/// A home whose hub cache has all of `owner/model` but its weights.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        let refs = host.0.path().join("hub/models--owner--model/refs");
        fs::create_dir_all(&refs).and(fs::create_dir_all(host.snapshot())).unwrap();
        fs::write(refs.join("main"), "c".repeat(40)).unwrap();
        for name in ["config.json", "tokenizer.json", "model.safetensors.index.json"] {
            fs::copy(tiny_v4().join(name), host.snapshot().join(name)).unwrap();
        }
        host
    }

    fn snapshot(&self) -> PathBuf {
        self.0.path().join("hub/models--owner--model/snapshots").join("c".repeat(40))
    }

    fn edit_config(&self, old: &str, new: &str) {
        let path = self.snapshot().join("config.json");
        let text = fs::read_to_string(&path).unwrap();
        assert!(text.contains(old));
        fs::write(path, text.replace(old, new)).unwrap();
    }

    fn weir(&self, command: &str, flags: &str) -> Command {
        let mut weir = weir();
        weir.args([command, "--port=0", "--log-level=error", "--model-path=owner/model"]);
        weir.args(flags.split_whitespace());
        weir.env("HF_HOME", self.0.path()).env("HF_HUB_OFFLINE", "1");
        weir
    }

    #[track_caller]
    fn assert_both_fail(&self, flags: &str, variables: &[(&str, &str)], cause: &str) {
        for command in ["serve", "up"] {
            assert_fails_in_one_line(self.weir(command, flags).envs(variables.to_vec()), cause);
        }
    }
}

/// The folders of the simulated driver and of NVRTC.
fn ptxsim() -> Option<Vec<PathBuf>> {
    crate::skip::or_skip(env::var_os("PTXSIM").ok_or("this test needs tests/ptxsim/run"))?;
    Some(env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap()).collect())
}

#[test]
fn flags_that_do_not_suit_the_config_are_refused_before_the_download() {
    let host = Host::new();
    host.assert_both_fail("--backend cpu --tp 2", &[], REACHES_THE_DOWNLOAD);
    host.assert_both_fail("--backend cpu --tp 3", &[], "3 ranks do not divide");
    host.assert_both_fail("--backend cpu --speculative-algorithm DSPARK", &[], "not DSPARK");
    host.assert_both_fail("--backend cpu --chat-template /no/such/file", &[], "/no/such/file");
    host.edit_config(r#""expert_dtype": "fp4""#, r#""expert_dtype": "fp8""#);
    host.assert_both_fail("--backend cpu", &[], "`expert_dtype`");
}

#[test]
fn what_does_not_fit_in_ram_is_refused_before_the_download_and_up_counts_both_workers() {
    let host = Host::new();
    let with_cache = |size: &str| format!("--backend cpu --enable-hicache {size}");
    let (_, _, error) = run(&mut host.weir("serve", &with_cache("--hicache-size 1000TB")));
    let limit = error.split(" GB. Lower").next().unwrap().rsplit(' ').next().unwrap();
    let limit: f64 = limit.parse().expect(&error);
    let size = |share: f64| with_cache(&format!("--hicache-size {}", share * limit));
    host.assert_both_fail(&size(0.75), &[], REACHES_THE_DOWNLOAD);
    host.assert_both_fail(&size(1.5), &[], "does not fit");

    // A ratio is for each worker, so one that suits `weir serve` can be too much for `weir up`.
    let (_, _, error) = run(&mut host.weir("serve", &with_cache("--hicache-ratio 1000000")));
    let size = error.split("a host cache of ").nth(1).expect(&error).split(' ').next().unwrap();
    let ratio = 0.75 * limit / (size.parse::<f64>().unwrap() / 1e6);
    let flags = with_cache(&format!("--hicache-ratio {ratio}"));
    assert_fails_in_one_line(&mut host.weir("serve", &flags), REACHES_THE_DOWNLOAD);
    assert_fails_in_one_line(&mut host.weir("up", &flags), "for 2 workers does not fit");

    // The experts then take 1.7 TB.
    host.edit_config(r#""n_routed_experts": 4"#, r#""n_routed_experts": 1024"#);
    host.edit_config(r#""moe_intermediate_size": 512"#, r#""moe_intermediate_size": 65536"#);
    host.edit_config(r#""hidden_size": 128"#, r#""hidden_size": 4096"#);
    host.assert_both_fail("--backend cpu", &[], "on the CPU, and");
}

#[test]
fn with_a_gpu_visible_auto_never_falls_back_and_says_so_before_the_download() {
    let Some(folders) = ptxsim() else { return };
    let (host, two) = (Host::new(), ("PTXSIM_DEVICES", "2"));
    let small = "--max-running-requests 2 --chunked-prefill-size 32";
    host.assert_both_fail(&format!("--tp 4 {small}"), &[two], "but 2 are visible");
    host.assert_both_fail("--base-gpu-id 2", &[two], "but 2 are visible");
    host.assert_both_fail(small, &[("PTXSIM_MEMORY_MB", "8")], "leave no KV pool");
    let large_steps = "--max-running-requests 2 --chunked-prefill-size 65536";
    host.assert_both_fail(large_steps, &[("PTXSIM_MEMORY_MB", "256")], "with its activations");

    // The driver alone, with no toolkit or Python to find the other libraries in.
    let home = host.0.path().to_str().unwrap();
    symlink(folders[0].join("libcuda.so.1"), host.0.path().join("libcuda.so.1")).unwrap();
    let bare = ["LD_LIBRARY_PATH", "CUDA_HOME", "HOME", "PATH", "VIRTUAL_ENV", "CONDA_PREFIX"];
    let bare = [&bare.map(|name| (name, home))[..], &[two]].concat();
    host.assert_both_fail("", &bare, "an NVIDIA GPU is visible, but CUDA cannot start: NVRTC");
    host.assert_both_fail("--dtype float32", &bare, REACHES_THE_DOWNLOAD);
    host.assert_both_fail("--backend cpu", &bare, REACHES_THE_DOWNLOAD);
    let cuda_home = env::var("CUDA_HOME").unwrap();
    let with_nvrtc = [&bare[..], &[("CUDA_HOME", &*cuda_home)]].concat();
    host.assert_both_fail(
        &format!("--tp 2 {small}"),
        &with_nvrtc,
        "NCCL (libnccl.so.2) is missing",
    );
    host.assert_both_fail(&format!("--tp 1 {small}"), &with_nvrtc, REACHES_THE_DOWNLOAD);
    host.assert_both_fail(small, &[("PTXSIM_DEVICES", "0")], REACHES_THE_DOWNLOAD);
}

#[test]
fn nccl_is_set_up_from_a_probe_of_peer_access_unless_the_operator_has_set_it_up() {
    let (Some(_), folder) = (ptxsim(), tempfile::tempdir().unwrap()) else { return };
    let path = folder.path().to_str().unwrap();
    // The variables as NCCL finds them when it starts.
    let settings = |command: &str, variables: &[(&str, &str)]| {
        let mut weir = weir();
        weir.args([command, "--port=0", "--tp=2", "--base-gpu-id=1", "--fp8-prefill=never"]);
        weir.args(&SMALL[2..]).arg("--model-path").arg(tiny_v4());
        weir.env_remove("NCCL_P2P_LEVEL").env_remove("NCCL_P2P_DISABLE");
        weir.env("PTXSIM_DEVICES", "3").envs(variables.to_vec());
        let line = Server::spawn(&mut weir).logs("using NCCL ");
        line.rsplit_once(')').unwrap().1.to_owned()
    };
    assert_eq!(settings("serve", &[]), ", NCCL_P2P_LEVEL=SYS");
    assert_eq!(settings("up", &[]), ", NCCL_P2P_LEVEL=SYS");
    assert_eq!(settings("serve", &[("PTXSIM_P2P", "0")]), "");
    assert_eq!(settings("serve", &[("NCCL_P2P_LEVEL", "PIX")]), ", NCCL_P2P_LEVEL=PIX");
    assert_eq!(settings("serve", &[("NCCL_P2P_DISABLE", "0")]), ", NCCL_P2P_DISABLE=0");
    fs::write(folder.path().join("nccl.conf"), "NCCL_DEBUG=WARN\nNCCL_P2P_LEVEL=PIX\n").unwrap();
    assert_eq!(settings("serve", &[("NCCL_CONF_FILE", &format!("{path}/nccl.conf"))]), "");
    // The kernels fail, so no write arrives.
    ["1", "2"].iter().for_each(|gpu| fs::write(folder.path().join(gpu), "").unwrap());
    assert_eq!(settings("serve", &[("PTXSIM_FAULTS", path)]), ", NCCL_P2P_DISABLE=1");
}

#[test]
#[ignore = "full run"]
fn on_cuda_the_largest_steps_run_before_readiness_unless_warm_up_is_skipped() {
    let (Some(_), folder) = (ptxsim(), tempfile::tempdir().unwrap()) else { return };
    let stats = folder.path().join("stats.json");
    // How often inputs have been rounded to FP8 by the time it is ready.
    let roundings = |flags: &[&str]| {
        let mut weir = weir();
        weir.args(["serve", "--tp=2", "--fp8-prefill=always", "--model-path"]).arg(tiny_v4());
        weir.args(SMALL).args(["--backend=cuda", "--chunked-prefill-size=32"]).args(flags);
        weir.env("PTXSIM_DEVICES", "2").env("PTXSIM_STATS", &stats);
        let _server = Server::spawn(&mut weir).ready();
        let stats: serde_json::Value = serde_json::from_slice(&fs::read(&stats).unwrap()).unwrap();
        stats["kernels"]["round_fp8"]["launches"].as_u64().unwrap_or(0)
    };
    // Only the trial of FP8 GEMMs and the largest prefill program round their inputs.
    assert!(roundings(&[]) > roundings(&["--skip-server-warmup"]));
}

/// Opening a pipe that has no writer blocks, as storage that has hung does.
#[test]
fn a_start_that_advances_gets_more_time_from_systemd_and_one_that_stalls_ends_with_its_phase() {
    // Under `weir up`, only a worker reads the tokenizer of a model whose weights are at hand.
    for (command, file, phase) in [
        ("serve", "model-00002-of-00007.safetensors", "while checking the model"),
        ("up", "tokenizer.json", "worker did not start: start-up made no progress for 2s while"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        for entry in fs::read_dir(tiny_v4()).unwrap().flatten().filter(|e| e.file_name() != file) {
            symlink(entry.path(), dir.path().join(entry.file_name())).unwrap();
        }
        assert!(run(Command::new("mkfifo").arg(dir.path().join(file))).0);
        let systemd = UnixDatagram::bind(dir.path().join("notify")).unwrap();
        let mut weir = weir();
        weir.args([command, "--startup-watchdog-timeout=2", "--model-path"]).arg(dir.path());
        let mut server =
            Server::spawn(weir.args(SMALL).env("NOTIFY_SOCKET", dir.path().join("notify")));
        assert_eq!(server.wait().code(), Some(1));
        assert!(server.log().lines().last().unwrap().contains(phase));
        let mut message = [0; 64];
        systemd.set_nonblocking(true).unwrap();
        let length = systemd.recv(&mut message).unwrap();
        assert_eq!(message[..length].trim_ascii(), b"EXTEND_TIMEOUT_USEC=62000000");
    }
}
