//! TLS for Weir's HTTP clients, and the cryptography that they share with its server.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use ureq::tls::{RootCerts, TlsConfig, TlsConfigBuilder};

#[expect(
    deprecated,
    reason = "DeepSeek's prompt crate builds ring anyway, and one provider is enough"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Trusts what the system trusts, so that a company's own certificate authority works.
pub fn tls_config() -> TlsConfigBuilder {
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider())
        .root_certs(RootCerts::PlatformVerifier)
}
