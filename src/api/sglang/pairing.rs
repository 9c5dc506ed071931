//! Serving behind SGLang's router in its prefill/decode mode.
//!
//! That router posts one body to both workers. Here the decode worker owns the request and asks the
//! prefill worker itself, so the prefill worker's copy is acknowledged and nothing else. Neither copy
//! can then wait for the other, or outlive it.

use std::sync::Once;

use crate::{
    api::{call::Call, error::ApiError, field::Field},
    transport::Address,
};

/// Where a prefill worker listens for its peers, besides its HTTP port, unless it is told otherwise.
pub const BOOTSTRAP_PORT: u16 = 8998;

pub fn is_paired(call: &Call) -> bool {
    !call.body.value["bootstrap_room"].is_null()
}

pub fn is_prefill_copy(call: &Call) -> bool {
    is_paired(call) && call.service.settings.is_prefill
}

/// The prefill worker that the request names, if the operator allows it.
pub fn prefill_worker(call: &Call) -> Result<Option<String>, ApiError> {
    let port = first(call.body.get("bootstrap_port"))?.integer(1..=u16::MAX)?;
    let host = first(call.body.get("bootstrap_host"))?;
    let Some(name) = host.text()? else { return Ok(None) };
    let address = Address::new(name, port.unwrap_or(BOOTSTRAP_PORT))
        .map_err(|why| host.invalid(format!("is not valid: {why}")))?;
    if call.service.settings.allowed_peers.allows(&address) {
        return Ok(Some(address.to_string()));
    }
    static WARNING: Once = Once::new();
    WARNING.call_once(|| {
        tracing::warn!(
            "a request names the prefill worker {address}, which is not in --allowed-peers: such \
             prompts are computed here"
        );
    });
    Ok(None)
}

/// For a batch, the router repeats each field in a list.
fn first(field: Field<'_>) -> Result<Field<'_>, ApiError> {
    let item = if field.value.is_array() { field.items()?.next() } else { None };
    Ok(item.unwrap_or(field))
}
