use std::env;
use std::process::ExitCode;

/// NCCL takes these only from the environment. They suit ranks that are threads of one process,
/// each of which only replays graphs on one stream. A value that the user has set wins.
const NCCL_DEFAULTS: [(&str, &str); 5] = [
    // Else ranks connect, or register buffers with each other, in the middle of a capture, where
    // they would wait without end for one that has failed.
    ("NCCL_RUNTIME_CONNECT", "0"),
    ("NCCL_GRAPH_REGISTER", "0"),
    // One stream orders the calls already, so the event nodes that would do so only cost time.
    ("NCCL_GRAPH_MIXING_SUPPORT", "0"),
    // Else a kernel's first launch resizes the GPU's stacks, which can hang beside a waiting rank.
    ("NCCL_SET_STACK_SIZE", "1"),
    // NCCL's sockets are not authenticated, and no rank is on another host.
    ("NCCL_SOCKET_IFNAME", "lo"),
];

fn main() -> ExitCode {
    let is_unset = |name: &str| env::var_os(name).is_none();
    // Mesa's layer for ordering adapters prints an error on a machine without a desktop. Weir
    // orders them itself, so the layer is wanted only by someone who has configured it.
    let needless_layer = is_unset("XDG_RUNTIME_DIR") && is_unset("MESA_VK_DEVICE_SELECT");
    let mesa = needless_layer.then_some(("NODEVICE_SELECT", "1"));
    for (name, value) in NCCL_DEFAULTS.into_iter().chain(mesa).filter(|(name, _)| is_unset(name)) {
        // SAFETY: no other thread exists yet.
        unsafe { env::set_var(name, value) };
    }
    #[cfg(target_os = "linux")]
    buffer_c_output_by_line();
    let code = weir::main();
    #[cfg(target_os = "linux")]
    if code == ExitCode::FAILURE {
        fail_at_once();
    }
    code
}

/// NCCL logs to C's standard output. Into a pipe or a file, its last lines before a hang would stay
/// in the buffer.
#[cfg(target_os = "linux")]
fn buffer_c_output_by_line() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: nothing has used the stream yet, and C allocates the buffer.
    unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0) };
}

/// Skips the libraries' exit handlers. CUDA's wait for the GPUs, and a hung GPU may be why the
/// process has to end.
#[cfg(target_os = "linux")]
fn fail_at_once() -> ! {
    let _ = std::io::Write::flush(&mut std::io::stdout());
    // SAFETY: a null stream means all of C's, such as NCCL's log. `_exit` has no precondition.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(1)
    }
}
