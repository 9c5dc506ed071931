use super::*;
use crate::backend::cases;

#[test]
fn every_op_matches_the_reference() {
    match open(0, 1, Options::default()) {
        Ok(mut devices) => cases::assert_all(&mut *devices[0]),
        Err(error) => {
            assert!(std::env::var_os("CI").is_none(), "{error}");
            eprintln!("skipped: {error}");
        }
    }
}
