//! Sizes in messages. Each keeps one unit however large it is, so that it can be compared with its
//! neighbours and with a setting. (`indicatif`, which picks a unit to fit, formats downloads.)

/// For device memory, as drivers report it.
pub fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

/// For host memory and caches, whose sizes are set in decimal gigabytes.
pub fn gigabytes(bytes: u64) -> String {
    // At least two significant digits.
    let decimals = 10_u32.saturating_sub(bytes.checked_ilog10().unwrap_or(9)).max(1) as usize;
    format!("{:.decimals$} GB", bytes as f64 / 1e9)
}

#[test]
fn small_sizes_keep_two_digits() {
    let sizes = [0, 65_000_000, 500_000_000, 1_500_000_000, 300_000_000_000].map(gigabytes);
    assert_eq!(sizes, ["0.0 GB", "0.065 GB", "0.50 GB", "1.5 GB", "300.0 GB"]);
}
