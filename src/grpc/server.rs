//! Runs the gRPC server, with health and reflection, within its bounds.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::admin::Admin;
use super::audiences::Audiences;
use super::incoming::{Lane, accept};
use super::proto::admin_service_server::{self, AdminServiceServer};
use super::proto::audience_service_server::{self, AudienceServiceServer};
use super::proto::{DESCRIPTORS, lookup_service_server};
use super::router::Router;
use crate::node::Phase;
use crate::status::Monitor;
use crate::system::{cores, wake_promptly};

const MAX_STREAMS: u32 = 1024;
pub const MAX_ADMIN_REQUEST_BYTES: usize = 64 << 20;
/// Health and reflection need no token, so their callers must not be able to make the server hold much.
const MAX_OPEN_REQUEST_BYTES: usize = 4 << 10;
/// What each stalled stream can leave unread.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
/// h2 closes a connection whose unread small frames cost more than half of this.
const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;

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
    let admin =
        AdminServiceServer::new(Admin(node.clone(), monitor)).max_decoding_message_size(MAX_ADMIN_REQUEST_BYTES);
    let generated = Routes::new(admin)
        .add_service(AudienceServiceServer::new(Audiences::new(node.clone())))
        .add_service(health.max_decoding_message_size(MAX_OPEN_REQUEST_BYTES))
        .add_service(reflection().build_v1()?.max_decoding_message_size(MAX_OPEN_REQUEST_BYTES))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_OPEN_REQUEST_BYTES));
    let router = Router::new(node.clone(), generated);
    let threads = (0..cores()).map(|_| start_thread(router.clone(), node.phase(), max_age));
    let (lanes, threads): (Vec<_>, Vec<_>) = threads.collect::<io::Result<_>>()?;
    tokio::select! {
        () = accept(node, listener, &lanes) => {}
        () = until_closing => {}
    }
    for ended in threads {
        ended.await??;
    }
    Ok(())
}

/// Each core has a thread, a runtime and connections of its own. Calls then cross no cores, and tasks run in the order
/// in which they became ready, which is what lets a round's answers be sent together.
fn start_thread(
    router: Router,
    mut phase: watch::Receiver<Phase>,
    max_age: Duration,
) -> io::Result<(Lane, oneshot::Receiver<Result<()>>)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ((lane, connections), (end, ended)) = (Lane::new(runtime.handle().clone()), oneshot::channel());
    let server = Server::builder()
        .max_concurrent_streams(MAX_STREAMS)
        .http2_max_local_error_reset_streams(Some(MAX_STREAMS as usize))
        .http2_max_pending_accept_reset_streams(Some(MAX_STREAMS as usize))
        .http2_keepalive_interval(Some(Duration::from_secs(60)))
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_connection_age(max_age);
    std::thread::Builder::new().name("serve".into()).spawn(move || {
        wake_promptly();
        let closing = async move { drop(phase.wait_for(|phase| *phase == Phase::Closing).await) };
        let served =
            runtime.block_on(server.serve_with_incoming_shutdown(router, ReceiverStream::new(connections), closing));
        let _ = end.send(served.map_err(Into::into));
    })?;
    Ok((lane, ended))
}

async fn report_health(reporter: &HealthReporter, phase: Phase) {
    let status = if phase == Phase::Ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for service in [
        "",
        lookup_service_server::SERVICE_NAME,
        audience_service_server::SERVICE_NAME,
        admin_service_server::SERVICE_NAME,
    ] {
        reporter.set_service_status(service, status).await;
    }
}
