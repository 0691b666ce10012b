//! What one server of the fleet can be asked to do.

use std::path::Path;
use std::time::Duration;

use segmentd::ingest::Refusal;
use segmentd::model::{Clock, DeliveryState};
use segmentd::node::{Node, Role};
use segmentd::store::Act;

use super::machine::Machine;
use super::plain::{LAYER, key};
use super::written::{Call, EVENTS_FEED};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Start,
    Scan,
    Snapshot,
    Erase(usize),
    Unerase(usize),
    Withdraw(usize),
    Release(usize),
    Rebuild(&'static str),
    Drop(&'static str),
    SetLayer(u32),
    Write(Call),
    DropEvents,
}

/// How an operation ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Acknowledged,
    /// It changed nothing.
    Refused,
    Unknown(String),
}

/// An operator empties a data folder that is too damaged to open.
pub fn start(machine: &mut Machine, inbox: Option<&Path>, clock: &Clock, grace: Duration) -> Outcome {
    let mut started = machine.start(inbox, clock, grace);
    if started.as_ref().is_err_and(|error| error.contains("is damaged")) {
        assert!(machine.is_spoiled, "a server has damaged its own disk: {started:?}");
        machine.lose_disk();
        started = machine.start(inbox, clock, grace);
    }
    started.map_or_else(Outcome::Unknown, |()| Outcome::Acknowledged)
}

/// `number` is what an erase or an unerase tells the audit.
pub fn call(node: &Node, operation: Operation, paths: &[String], number: usize) -> Outcome {
    let act = Act { subject: number.to_string(), ..Act::default() };
    let failed = |errors: Vec<String>| if errors.is_empty() { Ok(()) } else { Err(Refusal::Failed(errors.join("; "))) };
    let result = match operation {
        Operation::Start => unreachable!("a start needs no node"),
        Operation::Scan => {
            let mut errors = node.scan().errors;
            // A replica may have an opt-out that was never acknowledged, and that the loader lacks.
            errors.retain(|error| {
                !(matches!(node.role(), Role::Replica(..)) && error.contains("this replica's opt-outs"))
            });
            failed(errors)
        }
        Operation::Snapshot => node.store().log().snapshot().map_err(|error| Refusal::Failed(error.to_string())),
        Operation::Erase(listener) => node.erase(&[key(listener)], Some(act)).map(drop),
        Operation::Unerase(listener) => node.unerase(&[key(listener)], Some(act)).map(drop),
        Operation::Write(call) => node
            .write(&[call.write()])
            .and_then(|mut wrote| wrote.outcomes.remove(0).map_err(|refused| Refusal::NotNow(refused.to_string()))),
        Operation::DropEvents => node.drop_events_feed(EVENTS_FEED).map(drop),
        Operation::Withdraw(file) => node.change(|loader, config| loader.withdraw(config, &paths[file])).map(drop),
        Operation::Release(file) => node.change(|loader, config| loader.release(config, &paths[file])).map(|report| {
            assert!(report.deliveries.iter().all(|delivery| delivery.state == DeliveryState::Applied), "{report:?}");
        }),
        Operation::Rebuild(feed) => node.change(|loader, config| loader.rebuild(config, feed, false)).map(drop),
        Operation::Drop(feed) => node.change(|loader, config| loader.drop_feed(config, feed)).map(drop),
        Operation::SetLayer(body) => node.change(|loader, _| {
            let saved = loader.store().set_layers(&[(LAYER.into(), Some(body.to_string().as_bytes()))]);
            saved.map_err(|error| Refusal::Failed(error.to_string()))
        }),
    };
    match result {
        Ok(()) => Outcome::Acknowledged,
        Err(Refusal::Unknown(_) | Refusal::NotNow(_)) => Outcome::Refused,
        Err(Refusal::Failed(why)) => Outcome::Unknown(why),
    }
}
