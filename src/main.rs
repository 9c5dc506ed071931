use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    for (name, value) in weir::environment_defaults() {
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
