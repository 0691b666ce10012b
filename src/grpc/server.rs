//! Runs the gRPC server, with health and reflection, within its bounds.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::admin::Admin;
use super::calls::Services;
use super::head::MAX_ADMIN_REQUEST_BYTES;
use super::incoming::Threads;
use super::proto::admin_service_server::{self, AdminServiceServer};
use super::proto::audience_service_server::{self, AudienceServiceServer};
use super::proto::{DESCRIPTORS, lookup_service_server, write_service_server};
use crate::answer::Audiences;
use crate::node::Phase;
use crate::status::Monitor;

/// Serves until the node is closing and its calls have ended. A connection is told to reconnect after `max_age`.
pub async fn serve(monitor: Arc<Monitor>, listener: TcpListener, max_age: Duration) -> Result<()> {
    let node = monitor.node().clone();
    let (reporter, health) = tonic_health::server::health_reporter();
    let mut phase = node.phase();
    report_health(&reporter, Phase::Starting).await;
    let until_closing = async move {
        loop {
            let now = *phase.borrow_and_update();
            report_health(&reporter, now).await;
            if now == Phase::Closing || phase.changed().await.is_err() {
                return;
            }
        }
    };
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
        builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let admin = AdminServiceServer::new(Admin { node: node.clone(), monitor })
        .max_decoding_message_size(MAX_ADMIN_REQUEST_BYTES);
    let generated = Routes::new(admin)
        .add_service(AudienceServiceServer::new(Audiences::new(node.clone())))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let threads = Threads::start()?;
    tokio::select! {
        () = threads.accept(Arc::new(Services::new(node, generated)), listener, max_age) => {}
        () = until_closing => {}
    }
    threads.until_all_have_closed().await;
    Ok(())
}

async fn report_health(reporter: &HealthReporter, phase: Phase) {
    let status = if phase == Phase::Ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for service in [
        "",
        lookup_service_server::SERVICE_NAME,
        write_service_server::SERVICE_NAME,
        audience_service_server::SERVICE_NAME,
        admin_service_server::SERVICE_NAME,
    ] {
        reporter.set_service_status(service, status).await;
    }
}
