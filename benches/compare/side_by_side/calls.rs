//! The rows for calls: how many ids a server answers when it is kept busy.

use anyhow::Result;

use super::{Bench, Contender, Row, loads};
use crate::grpc_load::{self, CALLS_IN_FLIGHT, Call, Method};
use crate::machine::{Rate, pin};
use crate::plain_load::{self, Command, Peer, Read};
use crate::report::{self, IDLE};
use crate::samples::Samples;

/// Each call, and the reads that Valkey and memcached may answer it with.
const CALLS: [(Row, &str, Call, &[Read]); 9] = {
    use Command::{Get, MetaGet, Mget, Smembers, Smismember, TextGet};
    const BATCHED: &[Read] =
        &[Mget.pipelined(), Get.pipelined(), Smembers.pipelined(), TextGet.pipelined(), MetaGet.pipelined()];
    const SINGLY: &[Read] = &[Get.singly(), Smembers.singly(), TextGet.singly(), MetaGet.singly()];
    const STREAMS: Call = Call { connections: CALLS_IN_FLIGHT, depth: 1, ..Call::STREAM };
    [
        (Row::Batch, report::BATCH, Call::BATCH, BATCHED),
        (Row::Numbered, report::NUMBERED, Call::BATCH, BATCHED),
        // On one connection the client and the server would take turns, each idle while the other works.
        (Row::NumberedWall, report::NUMBERED_WALL, Call::BATCH.over(2), BATCHED),
        (Row::Stream, report::STREAM, Call::STREAM, &[Get.pipelined(), Smembers.pipelined(), MetaGet.pipelined()]),
        (Row::StreamApart, report::STREAM_APART, STREAMS, SINGLY),
        (Row::Lookup, report::LOOKUP, Call::LOOKUP, SINGLY),
        (Row::Lookup, report::LOOKUP_PIPELINED, Call::LOOKUP, &[Get.on_one_connection(), MetaGet.on_one_connection()]),
        (Row::LookupApart, report::LOOKUP_APART, Call::LOOKUP.over(CALLS_IN_FLIGHT), SINGLY),
        (Row::IsMember, report::IS_MEMBER, Call::IS_MEMBER, &[Get.singly(), Smismember.singly()]),
    ]
};

pub fn any_wanted(bench: &Bench) -> bool {
    bench.wants(&CALLS.map(|(row, ..)| row))
}

pub async fn round(bench: &Bench<'_>, contenders: &[Contender], peers: &[Peer], samples: &mut Samples) -> Result<()> {
    let (workload, time) = (&bench.reference.truth.workload, bench.options.round_time());
    // Several rows have the same read, which is measured once in a round.
    let mut measured: Vec<(Read, Rate)> = Vec::new();
    for (row, measure, call, reads) in CALLS.into_iter().filter(|&(row, ..)| bench.wants(&[row])) {
        for Contender { who, server, truth, numbered, .. } in contenders {
            let truth = match row {
                _ if *who == IDLE => (bench.args.idle_tonic && call.method == Method::Lookup).then_some(truth),
                Row::Numbered | Row::NumberedWall => numbered.as_ref(),
                _ => Some(truth),
            };
            if let Some(truth) = truth {
                add_rate(samples, measure, who, server.process.rate(grpc_load::run(server, truth, call, time)).await?);
            }
        }
        for &read in reads {
            let Some(peer) = peers.iter().find(|peer| peer.store == read.command.store()) else { continue };
            let rate = match measured.iter().find(|(earlier, _)| *earlier == read) {
                Some(&(_, rate)) => rate,
                None => peer.process.rate(plain_load::run(peer.address, workload, read, time)).await?,
            };
            measured.push((read, rate));
            add_rate(samples, measure, &read.name(), rate);
        }
    }
    Ok(())
}

/// The difference is small, so one store is served both ways, in many short turns.
pub async fn token(bench: &Bench<'_>, samples: &mut Samples) -> Result<()> {
    let time = bench.options.round_time() / 2;
    for build in &bench.builds {
        let (mut site, server, _) = loads::first(bench, build, &bench.reference).await?;
        server.stop().await?;
        for _ in 0..3 * bench.options.rounds {
            for (measure, required) in [(report::LOOKUP_OPEN, false), (report::LOOKUP_TOKEN, true)] {
                site.requires_token = required;
                let server = site.start(&bench.cores.server).await?;
                let _pinned = pin(&bench.cores.client)?;
                let rate = grpc_load::warm_rate(&server, &bench.reference.truth, Call::LOOKUP, time / 2, time).await?;
                samples.add(measure, build.build, rate.ids_a_cpu_second);
                server.stop().await?;
            }
        }
    }
    Ok(())
}

/// Keeps the figures by both clocks, whichever `measure` names.
pub fn add_rate(samples: &mut Samples, measure: &str, who: &str, rate: Rate) {
    samples.add(&measure.replace("wall-clock", "CPU"), who, rate.ids_a_cpu_second);
    samples.add(&measure.replace("CPU", "wall-clock"), who, rate.ids_a_second);
}
