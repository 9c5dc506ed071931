//! TLS 1.3 between holders of one secret.
//!
//! rustls has no pre-shared keys, so the secret seeds an Ed25519 key. Both ends present it as a raw
//! public key (RFC 7250) and accept no other. Traffic keys come from X25519, so a secret that leaks
//! does not open what was recorded earlier.
//!
//! A TLS server shows its key to anyone, who could then test guesses of the secret at leisure. The
//! caller is therefore the TLS server, and a stranger who dials a worker is shown nothing.

use std::{io, sync::Arc};

use anyhow::ensure;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName,
    PeerIncompatible, ServerConfig, SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys, Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring},
    pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::{Error, Stream};

const MIN_SECRET_BYTES: usize = 16;
/// What precedes an Ed25519 seed in PKCS #8 (RFC 8410, section 7).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Held as the seed of a key, and cannot be printed.
#[derive(Clone)]
pub struct Secret([u8; 32]);

impl Secret {
    /// Ignores white space around `text`, such as a file's last newline.
    pub fn new(text: &str) -> anyhow::Result<Self> {
        let text = text.trim();
        ensure!(text.len() >= MIN_SECRET_BYTES, "it must have at least {MIN_SECRET_BYTES} bytes");
        Ok(Self(blake3::derive_key("weir link signing key v1", text.as_bytes())))
    }

    /// The text of a new secret.
    pub fn generate() -> String {
        blake3::Hash::from_bytes(random()).to_string()
    }

    fn key(&self) -> CertifiedKey {
        let pkcs8 = [PKCS8_PREFIX, &self.0].concat();
        let key = ring::sign::any_eddsa_type(&pkcs8.into()).expect("any 32 bytes are a seed");
        let public = key.public_key().expect("an Ed25519 key has a public half").to_vec();
        CertifiedKey::new(vec![public.into()], key)
    }
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

pub struct Tls {
    caller: TlsAcceptor,
    answerer: TlsConnector,
}

impl Tls {
    pub fn new(secret: &Secret) -> Self {
        let key = secret.key();
        Self::with_keys(key.cert[0].to_vec().into(), key)
    }

    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is the one provider")]
    fn with_keys(trusted: SubjectPublicKeyInfoDer<'static>, own: CertifiedKey) -> Self {
        let provider = Arc::new(CryptoProvider {
            cipher_suites: vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256],
            kx_groups: vec![ring::kx_group::X25519],
            ..ring::default_provider()
        });
        let algorithms = provider.signature_verification_algorithms;
        let (verifier, own) = (Arc::new(OnlyKey { trusted, algorithms }), Arc::new(own));
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("the suite is one of TLS 1.3")
            .with_client_cert_verifier(verifier.clone())
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own.clone())));
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .expect("the suite is one of TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(own)));
        // Links last, so resuming one would save nothing.
        (server.send_tls13_tickets, client.resumption) = (0, Resumption::disabled());
        Self { caller: Arc::new(server).into(), answerer: Arc::new(client).into() }
    }

    pub async fn call<S: Stream>(&self, stream: S) -> io::Result<TlsStream<S>> {
        Ok(self.caller.accept(stream).await?.into())
    }

    pub async fn answer<S: Stream>(&self, stream: S) -> io::Result<TlsStream<S>> {
        let unchecked = ServerName::try_from("weir").expect("it is a host name");
        Ok(self.answerer.connect(unchecked, stream).await?.into())
    }
}

impl From<&rustls::Error> for Error {
    fn from(error: &rustls::Error) -> Self {
        use rustls::Error::*;
        match error {
            InvalidCertificate(CertificateError::ApplicationVerificationFailure)
            | AlertReceived(AlertDescription::AccessDenied) => Self::Secret,
            DecryptError | InvalidMessage(_) | AlertReceived(AlertDescription::BadRecordMac) => {
                Self::Corrupt
            }
            other => Self::Io(format!("TLS failed: {other}")),
        }
    }
}

/// Trusts one public key, in a server or in a client.
#[derive(Debug)]
struct OnlyKey {
    trusted: SubjectPublicKeyInfoDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl OnlyKey {
    fn check(&self, presented: &CertificateDer<'_>) -> Result<(), rustls::Error> {
        // Hashes compare in constant time, and the public key is as good as a hash of the secret.
        let is_trusted = blake3::hash(presented) == blake3::hash(&self.trusted);
        is_trusted.then_some(()).ok_or(CertificateError::ApplicationVerificationFailure.into())
    }
}

/// The methods that both of rustls's verifiers have.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            let Self { trusted, algorithms } = self;
            rustls::crypto::verify_tls13_signature_with_raw_key(
                message, trusted, signature, algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for OnlyKey {
    verify_signatures!();

    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for OnlyKey {
    verify_signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the caller, and the answerer, took the other for a peer.
    async fn meet(caller: &Tls, answerer: &Tls) -> (bool, bool) {
        let (near, far) = tokio::io::duplex(1 << 12);
        let (called, answered) = tokio::join!(caller.call(near), answerer.answer(far));
        (called.is_ok(), answered.is_ok())
    }

    #[tokio::test]
    async fn each_end_checks_the_other_for_the_key_and_for_its_private_half() {
        let [ours, other] = [1, 2].map(|byte| Secret([byte; 32]));
        let honest = Tls::new(&ours);
        assert_eq!(meet(&honest, &honest).await, (true, true));
        // One shows its own key, and one shows ours. Both would accept the honest end.
        for shown in [other.key().cert, ours.key().cert] {
            let key = CertifiedKey::new(shown, other.key().key);
            let impostor = Tls::with_keys(ours.key().cert[0].to_vec().into(), key);
            assert_eq!(meet(&impostor, &honest).await, (false, false));
            assert_eq!(meet(&honest, &impostor).await, (false, true));
        }
    }
}
