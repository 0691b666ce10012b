//! Sends requests on a fixed schedule, whether or not earlier ones have been answered, and times each from when it
//! was due. In that way a server that stalls is charged for every request that it kept waiting.

use std::collections::BTreeMap;
use std::pin::pin;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use hdrhistogram::Histogram;
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

const MAX_IN_FLIGHT: usize = 20_000;
const MAX_CAUSES: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    /// Requests that were answered with no error.
    pub answered: u64,
    /// The sum of the counts that those requests returned.
    pub found: u64,
    /// Failed requests, by cause.
    pub errors: BTreeMap<String, u64>,
    pub seconds: f64,
    /// From when a request was due to when it was answered.
    pub latency_us: Percentiles,
    /// From when a request was due to when it was begun. This much of the latency is the client's own.
    pub client_lag_us: Percentiles,
}

#[derive(Debug, Default, Serialize)]
pub struct Percentiles {
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p999: u64,
    pub max: u64,
}

/// Calls `ask` with 0, 1, 2… at `rate` a second, until `duration` has passed or `stop` is ready, and waits for the
/// answers. It gives up, with an error, when the server has fallen far behind.
pub async fn run<F>(
    rate: u32,
    duration: Duration,
    stop: impl Future<Output = ()>,
    mut ask: impl FnMut(u64) -> F,
) -> Outcome
where
    F: Future<Output = Result<u64>> + Send + 'static,
{
    let started = Instant::now();
    let mut schedule = schedule(rate, duration);
    let mut stop = pin!(stop);
    let mut in_flight = JoinSet::new();
    let mut outcome = Outcome::default();
    let (mut latency, mut client_lag) = (histogram(), histogram());
    let mut sending = true;
    while sending || !in_flight.is_empty() {
        tokio::select! {
            biased;
            Some(done) = in_flight.join_next() => match done.expect("a request does not panic") {
                (Ok(found), micros) => {
                    outcome.answered += 1;
                    outcome.found += found;
                    latency.saturating_record(micros);
                }
                (Err(error), _) => outcome.fail(&format!("{error:#}")),
            },
            () = &mut stop, if sending => sending = false,
            next = schedule.recv(), if sending => match next {
                None => sending = false,
                Some(_) if in_flight.len() == MAX_IN_FLIGHT => {
                    outcome.fail(&format!("stopped with {MAX_IN_FLIGHT} requests unanswered; lower the rate"));
                    sending = false;
                }
                Some((nth, due)) => {
                    client_lag.saturating_record(micros_since(due));
                    let answer = in_time(ask(nth));
                    in_flight.spawn(async move { (answer.await, micros_since(due)) });
                }
            },
        }
    }
    let seconds = started.elapsed().as_secs_f64();
    Outcome { seconds, latency_us: percentiles(&latency), client_lag_us: percentiles(&client_lag), ..outcome }
}

/// Fails a request that is never answered.
pub async fn in_time(answer: impl Future<Output = Result<u64>>) -> Result<u64> {
    tokio::time::timeout(TIMEOUT, answer).await.unwrap_or_else(|_| Err(anyhow!("no answer in {TIMEOUT:?}")))
}

impl Outcome {
    fn fail(&mut self, cause: &str) {
        let listed = self.errors.len() < MAX_CAUSES || self.errors.contains_key(cause);
        *self.errors.entry(if listed { cause } else { "other causes" }.to_owned()).or_default() += 1;
    }
}

/// Yields each request's number and time, at that time. It has a thread because tokio's timer ticks only each
/// millisecond, which is more than the latency to be measured.
fn schedule(rate: u32, duration: Duration) -> mpsc::Receiver<(u64, Instant)> {
    let (sender, receiver) = mpsc::channel(1024);
    thread::spawn(move || {
        // By default Linux lets a sleep run 50 µs over. Failing to change that shows as client lag.
        #[cfg(target_os = "linux")]
        let _ = rustix::thread::set_current_timer_slack(Some(std::num::NonZeroU64::MIN));
        let start = Instant::now();
        let offsets = (0..).map(|nth| (nth, Duration::from_secs(nth) / rate));
        for (nth, offset) in offsets.take_while(|&(_, offset)| offset < duration) {
            thread::sleep(offset.saturating_sub(start.elapsed()));
            if sender.blocking_send((nth, start + offset)).is_err() {
                break;
            }
        }
    });
    receiver
}

fn micros_since(due: Instant) -> u64 {
    due.elapsed().as_micros() as u64
}

fn histogram() -> Histogram<u64> {
    const DAY_US: u64 = 86_400_000_000;
    Histogram::new_with_max(DAY_US, 3).expect("the bounds are valid")
}

fn percentiles(histogram: &Histogram<u64>) -> Percentiles {
    let [p50, p90, p99, p999, max] = [0.5, 0.9, 0.99, 0.999, 1.0].map(|quantile| histogram.value_at_quantile(quantile));
    Percentiles { p50, p90, p99, p999, max }
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::sync::Arc;

    use anyhow::ensure;
    use tokio::sync::Barrier;

    use super::*;

    #[tokio::test]
    async fn requests_go_out_while_none_is_answered_and_errors_are_counted_by_cause() {
        let all_sent = Arc::new(Barrier::new(50));
        let ask = |nth| {
            let all_sent = all_sent.clone();
            async move {
                all_sent.wait().await;
                ensure!(nth % 10 != 0, "refused");
                Ok(2)
            }
        };
        let outcome = run(1_000, Duration::from_millis(50), pending(), ask).await;
        assert_eq!((outcome.answered, outcome.found), (45, 90));
        assert_eq!(outcome.errors, BTreeMap::from([("refused".into(), 5)]));
        // The second request was due 48 ms before the last, and cannot have been answered before it.
        assert!(outcome.latency_us.max >= 48_000);
    }

    #[tokio::test]
    async fn a_stop_ends_the_run_early() {
        let outcome = run(1_000, Duration::from_secs(3_600), async {}, |_| async { Ok(1) }).await;
        assert_eq!((outcome.answered, outcome.errors.len()), (0, 0));
    }
}
