//! The variables that Weir wants for the libraries that it loads.

use std::env;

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

/// The environment variables that the `weir` program sets for NCCL and Mesa, without those that
/// are set already.
///
/// The library never changes the environment. A program that runs a model on several NVIDIA GPUs
/// should set these before it starts a thread, or be started with them.
pub fn environment_defaults() -> Vec<(&'static str, &'static str)> {
    let is_unset = |name: &str| env::var_os(name).is_none();
    // Mesa's layer for ordering adapters prints an error on a machine without a desktop. Weir
    // orders them itself, so the layer is wanted only by someone who has configured it.
    let needless_layer = is_unset("XDG_RUNTIME_DIR") && is_unset("MESA_VK_DEVICE_SELECT");
    let mesa = needless_layer.then_some(("NODEVICE_SELECT", "1"));
    NCCL_DEFAULTS.into_iter().chain(mesa).filter(|(name, _)| is_unset(name)).collect()
}
