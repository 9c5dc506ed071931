use std::env;

fn main() -> std::process::ExitCode {
    // Mesa's layer for ordering adapters prints an error on a machine without a desktop. Weir
    // orders them itself, so the layer is wanted only by someone who has configured it.
    if ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT"].iter().all(|name| env::var_os(name).is_none()) {
        // SAFETY: no other thread exists yet.
        unsafe { env::set_var("NODEVICE_SELECT", "1") };
    }
    weir::main()
}
