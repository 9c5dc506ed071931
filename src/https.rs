//! TLS for Weir's HTTP clients.

use std::sync::Arc;

use ureq::tls::{RootCerts, TlsConfig};

/// Trusts what the system trusts, so that a company's own certificate authority works.
#[expect(
    deprecated,
    reason = "DeepSeek's prompt crate builds ring anyway, and one provider is enough"
)]
pub fn tls_config() -> TlsConfig {
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .root_certs(RootCerts::PlatformVerifier)
        .build()
}
