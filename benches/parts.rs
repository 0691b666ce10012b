//! Times the parts on one thread, on the reference workload: parsers, key hashing, merge, lookup, and what a call pays
//! for its token and metrics. `cargo bench --bench parts -- lookup` picks some. Only the merge uses every core.

use std::fs::{self, File};
use std::hint::black_box;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use flate2::read::MultiGzDecoder;
use indicatif::{MultiProgress, ProgressDrawTarget};
use parking_lot::Mutex;
use segmentd::access::bearer;
use segmentd::bucket::Bucket;
use segmentd::formats::groundtruth::{Columns, Rules, read_pings};
use segmentd::formats::layout::Rows;
use segmentd::formats::listeners::{ListenerFile, Parser};
use segmentd::formats::taxonomy::{self, Dialect};
use segmentd::formats::text::Text;
use segmentd::generate::{Deliveries, Feed, Shape, Workload, groundtruth};
use segmentd::ingest::{Config, Loader};
use segmentd::metrics::{Calls, Hits};
use segmentd::model::{Clock, Day, Environment, Id, IdType, Op, Order, SegmentNo, Tally};
use segmentd::query::{Directory, Lookups};
use segmentd::store::{BatchBuilder, Draft, Payload, Policy, Sorter, Store, Tuning};
use tempfile::tempdir;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const DAY: Day = Day(20_000);
/// Divides the sizes when `cargo test` runs these unoptimised.
const SHRINK: u64 = if cfg!(debug_assertions) { 1_000 } else { 1 };

criterion_group!(parts, parsers, keys, merge, lookup, overhead);
criterion_main!(parts);

fn parsers(criterion: &mut Criterion) {
    const ROWS: u64 = 20_000;
    let (inbox, workload, feed) = (tempdir().unwrap(), workload(ROWS, IdType::Gaid), Feed::triton());
    let files = Deliveries::new(&workload, inbox.path(), &feed, DAY).full(1).unwrap();
    let mut group = criterion.benchmark_group("parse");

    let (text, segment_ids, mut parser) = (inflated(&files[1]), Mutex::default(), Parser::default());
    let file = ListenerFile {
        rows: Rows::Full,
        id_type: &IdType::Gaid,
        segment_ids: &segment_ids,
        is_listed: &|_| false,
        is_erased_otherwise: None,
        full: segmentd::model::Op::Set,
    };
    group.throughput(Throughput::Elements(ROWS)).bench_function("listener rows", |bencher| {
        bencher.iter(|| {
            let mut records = 0;
            let count = |key, _, numbers: &[SegmentNo]| records += u64::from(!black_box((key, numbers)).1.is_empty());
            parser.parse(&file, &text, 0, count).unwrap();
            assert_eq!(records, ROWS);
        })
    });

    let (text, segments) = (inflated(&files[0]), workload.shape().segment_ids);
    group.throughput(Throughput::Elements(segments as u64)).bench_function("taxonomy rows", |bencher| {
        bencher.iter(|| {
            let mut text = Text::open("taxonomy.tsv", &text[..], u64::MAX).unwrap();
            assert_eq!(taxonomy::read(Dialect::Triton, &mut text).unwrap().0.len(), segments);
        })
    });

    let places = (100_000 / SHRINK) as u32;
    groundtruth::write(inbox.path(), "acme", DAY, ROWS, places, 1, &|n| workload.id_value(n), ROWS).unwrap();
    let text = inflated(&inbox.path().join("acme").join(DAY.to_string().replace('-', "/")).join("part_0001.csv.gz"));
    let rules = Rules::new(groundtruth::places_geojson(places, 1).as_bytes(), &["US".into()], None).unwrap();
    let header = Columns::find(&text, &mut Tally::default()).unwrap().unwrap();
    group.throughput(Throughput::Elements(ROWS)).bench_function("pings", |bencher| {
        bencher.iter(|| assert_eq!(read_pings(&text[header.bytes..], &header.columns, &rules, DAY).tally.rows, ROWS))
    });
}

fn keys(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("key");
    for id_type in [IdType::Gaid, IdType::Cookie, IdType::Ip] {
        let workload = workload(1_000, id_type.clone());
        let ids: Vec<_> = (0..1_000).map(|listener| workload.id(listener)).collect();
        group.throughput(Throughput::Elements(1_000)).bench_function(id_type.name(), |bencher| {
            bencher.iter(|| ids.iter().fold(0, |sum, id| sum ^ Id::parse(id.as_bytes()).unwrap().key.0))
        });
    }
}

/// A commit of four full volumes: it merges their runs into a table, and syncs it.
fn merge(criterion: &mut Criterion) {
    let listeners = 1_000_000 / SHRINK;
    let workload = workload(listeners, IdType::Gaid);
    let mut group = criterion.benchmark_group("merge");
    group.sample_size(10).throughput(Throughput::Elements(listeners)).bench_function("four runs", |bencher| {
        bencher.iter_custom(|iterations| {
            let once = |_| {
                let data = tempdir().unwrap();
                let (store, name) = (store(data.path()), Feed::triton().to_string());
                let mut draft = store.edit(&name, Policy { ttl_days: 35, history_days: 7, order_matters: true });
                (0..4).for_each(|volume| put_quarter(&mut draft, &workload, volume));
                let started = Instant::now();
                draft.commit().unwrap();
                let took = started.elapsed();
                assert!(store.view().feeds[&name].datasets[0].find(id(&workload, 0).key).is_some());
                took
            };
            (0..iterations).map(once).sum()
        })
    });
}

/// Random listeners of a table far larger than the CPU's caches, by their keys.
fn lookup(criterion: &mut Criterion) {
    const IDS: u64 = 100;
    let (folder, workload) = (tempdir().unwrap(), workload(10_000_000 / SHRINK, IdType::Gaid));
    // Loaded on first use, so that picking another benchmark does not wait for it.
    let directory = std::cell::LazyCell::new(|| {
        let (inbox, config) = (folder.path().join("inbox"), Config::default());
        Deliveries::new(&workload, &inbox, &Feed::triton(), DAY).full(4).unwrap();
        let inboxes = vec![Bucket::open(&inbox.to_string_lossy()).unwrap()];
        let progress = MultiProgress::with_draw_target(ProgressDrawTarget::hidden());
        let loader = Loader::new(Arc::new(store(&folder.path().join("data"))), inboxes, progress);
        assert_eq!(loader.scan(&config).errors, [""; 0]);
        fs::remove_dir_all(inbox).unwrap();
        Directory::new(loader.store().view(), loader.store().log().state(), &config.settings, &Default::default())
    });
    let mut group = criterion.benchmark_group("lookup");
    for (name, hit_ratio, together) in [("hits", 1.0, 1), ("hits together", 1.0, 100), ("misses", 0.0, 1)] {
        group.throughput(Throughput::Elements(IDS)).bench_function(name, |bencher| {
            let account = directory.account(&Feed::triton().owner()).unwrap();
            let (mut rng, mut lookups) = (fastrand::Rng::new(), Lookups::default());
            let draw = || (0..IDS).map(|_| id(&workload, workload.draw(&mut rng, hit_ratio))).collect::<Vec<_>>();
            let look_up = |ids: &mut Vec<Id>| {
                let (mut hits, mut listeners) = (0, Vec::with_capacity(together));
                for ids in ids.chunks(together) {
                    lookups.clear();
                    listeners
                        .extend(ids.iter().map(|id| lookups.push(account, &[id], |id| Some(((*id).clone(), &[])))));
                    for listener in listeners.drain(..) {
                        lookups.read(&listener, (DAY, Default::default()), |_, _, numbers| {
                            hits += black_box(numbers).len().min(1)
                        });
                    }
                }
                assert_eq!(hits as f64, IDS as f64 * hit_ratio);
            };
            bencher.iter_batched_ref(draw, look_up, BatchSize::PerIteration)
        });
    }
}

fn overhead(criterion: &mut Criterion) {
    let (calls, hits) = (Calls::default(), Hits::default());
    let mut group = criterion.benchmark_group("each call");
    group.bench_function("metrics", |bencher| {
        bencher.iter(|| {
            let started = Instant::now();
            black_box(&hits).count(&IdType::Gaid, true);
            black_box(&calls).record(0, started.elapsed(), 1);
        })
    });
    let header = format!("Bearer {}", "t".repeat(48));
    group.bench_function("token hash", |bencher| bencher.iter(|| bearer(black_box(header.as_bytes())).unwrap()));
}

fn workload(listeners: u64, id_type: IdType) -> Workload {
    Workload::new(Shape { listeners, id_type, ..Shape::default() }).unwrap()
}

fn id(workload: &Workload, listener: u64) -> Id {
    Id::parse(workload.id(listener).as_bytes()).unwrap()
}

fn store(data: &Path) -> Store {
    Store::open(data, Environment::Prod, Clock::fixed(DAY.start_unix_s()), Tuning::default()).unwrap()
}

fn put_quarter(draft: &mut Draft, workload: &Workload, volume: u64) {
    let intern = |rank| draft.segment_ids().lock().intern(workload.segment_id(rank)).unwrap();
    let numbers: Vec<_> = (0..workload.shape().segment_ids as u32).map(intern).collect();
    let mut batch = BatchBuilder::default();
    for listener in (volume..workload.shape().listeners).step_by(4) {
        let mut own: Vec<_> = workload.segments(listener).into_iter().map(|rank| numbers[rank as usize]).collect();
        own.sort_unstable();
        batch.push(id(workload, listener).key, Op::Set, DAY, &own);
    }
    let mut sorter = Sorter::new(draft.folder(), draft.opt_outs(), u64::MAX, None);
    sorter.push(batch.take()).unwrap();
    let runs = vec![(IdType::Gaid, sorter.finish().unwrap())];
    draft.put(&Order { day: DAY, volume, ..Order::default() }, Payload { runs, ..Payload::default() });
}

fn inflated(path: &Path) -> Vec<u8> {
    let mut text = Vec::new();
    MultiGzDecoder::new(File::open(path).unwrap()).read_to_end(&mut text).unwrap();
    text
}
