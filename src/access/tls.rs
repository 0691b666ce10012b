//! The server's certificate, and the authority that clients' certificates must come from.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::settings::{SettingsError, Tls};

pub fn read_tls(tls: &Tls) -> Result<Arc<ServerConfig>, SettingsError> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(faulty(&tls.certificate))?;
    let builder = match &tls.client_ca {
        None => builder.with_no_client_auth(),
        Some(path) => {
            let mut roots = RootCertStore::empty();
            certificates(path)?.into_iter().try_for_each(|root| roots.add(root)).map_err(faulty(path))?;
            builder.with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build().map_err(faulty(path))?,
            )
        }
    };
    let key = PrivateKeyDer::from_pem_file(&tls.key).map_err(faulty(&tls.key))?;
    let mut config =
        builder.with_single_cert(certificates(&tls.certificate)?, key).map_err(faulty(&tls.certificate))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, SettingsError> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(faulty(path))?;
    if found.is_empty() {
        Err(SettingsError(format!("{}: it holds no PEM certificate", path.display())))
    } else {
        Ok(found)
    }
}

fn faulty<E: Error>(path: &Path) -> impl Fn(E) -> SettingsError {
    move |error| SettingsError(format!("{}: {error}", path.display()))
}
