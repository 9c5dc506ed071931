//! Sizes in messages. Each keeps one unit however large it is, so that it can be compared with its
//! neighbours and with a setting. (`indicatif`, which picks a unit to fit, formats downloads.)

/// For device memory, as drivers report it.
pub fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

/// For host memory and caches, whose sizes are set in decimal gigabytes.
pub fn gigabytes(bytes: u64) -> String {
    let decimals = if bytes < 1_000_000_000 { 4 } else { 1 };
    format!("{:.decimals$} GB", bytes as f64 / 1e9)
}
