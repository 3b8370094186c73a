//! A cluster's identity.

use std::{fmt, sync::Arc};

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::{
    RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
    version::TLS13,
};

use crate::{Error, Fingerprint, Result};

/// The name in every certificate. Peers are told apart by their keys, not by host names.
pub(crate) const SERVER_NAME: &str = "partita";

/// One self-signed certificate and its private key, held by every member of a cluster. Each end of
/// a link trusts that certificate alone, so only holders of the key can connect or be connected to.
#[derive(Clone)]
pub struct Keys {
    pem: Arc<str>,
    client: Arc<QuicClientConfig>,
    server: Arc<QuicServerConfig>,
    /// Asks its peers for no certificate.
    public_server: Arc<QuicServerConfig>,
    fingerprint: Fingerprint,
}

pub(crate) fn unusable(cause: impl fmt::Display) -> Error {
    Error::Keys(cause.to_string())
}

#[allow(
    deprecated,
    reason = "the post-quantum provider is a long C build on a Raspberry Pi"
)]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn server(
    certificate: &CertificateDer<'static>,
    key: &PrivateKeyDer,
    clients: Arc<dyn ClientCertVerifier>,
) -> Result<Arc<QuicServerConfig>> {
    let mut server = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .map_err(unusable)?
        .with_client_cert_verifier(clients)
        .with_single_cert(vec![certificate.clone()], key.clone_key())
        .map_err(unusable)?;
    server.send_tls13_tickets = 0;
    Ok(Arc::new(server.try_into().map_err(unusable)?))
}

impl Keys {
    /// Makes keys for a new cluster, or for one run.
    pub fn generate() -> Result<Self> {
        // Ed25519 signatures have one length, so simulated runs replay packet for packet.
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).map_err(unusable)?;
        let mut settings = rcgen::CertificateParams::new([SERVER_NAME.into()]).map_err(unusable)?;
        settings.serial_number = Some(1.into());
        // A Raspberry Pi has no clock battery, and may wake up in 1970.
        settings.not_before = rcgen::date_time_ymd(1970, 1, 1);
        let certificate = settings.self_signed(&key).map_err(unusable)?;
        Self::from_pem(&(certificate.pem() + &key.serialize_pem()))
    }

    /// Reads what [`Keys::to_pem`] gave.
    pub fn from_pem(pem: &str) -> Result<Self> {
        let certificate = CertificateDer::from_pem_slice(pem.as_bytes())
            .map_err(|cause| Error::Keys(format!("no certificate ({cause})")))?;
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes())
            .map_err(|cause| Error::Keys(format!("no private key ({cause})")))?;
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone()).map_err(unusable)?;
        let roots = Arc::new(roots);
        let client = rustls::ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(unusable)?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(vec![certificate.clone()], key.clone_key())
            .map_err(unusable)?;
        let holders = WebPkiClientVerifier::builder_with_provider(roots, provider());
        Ok(Self {
            pem: pem.into(),
            client: Arc::new(client.try_into().map_err(unusable)?),
            server: server(&certificate, &key, holders.build().map_err(unusable)?)?,
            public_server: server(&certificate, &key, WebPkiClientVerifier::no_client_auth())?,
            fingerprint: Fingerprint::of(&certificate),
        })
    }

    /// The certificate and the private key, as PEM text. Whoever reads it can join the cluster.
    pub fn to_pem(&self) -> &str {
        &self.pem
    }

    /// What [`Endpoint::pinned`](crate::Endpoint::pinned) knows the holder of these keys by.
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    pub(crate) fn public_server(&self) -> quinn::ServerConfig {
        quinn::ServerConfig::with_crypto(self.public_server.clone())
    }

    pub(crate) fn client(&self) -> quinn::ClientConfig {
        quinn::ClientConfig::new(self.client.clone())
    }

    pub(crate) fn server(&self) -> quinn::ServerConfig {
        quinn::ServerConfig::with_crypto(self.server.clone())
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Keys(..)")
    }
}
