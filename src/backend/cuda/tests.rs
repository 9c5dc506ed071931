use super::*;
use crate::backend::cases;

#[test]
fn every_op_matches_the_reference() {
    cases::assert_all(&mut *open(0, 1, Options::default()).unwrap().remove(0));
}
