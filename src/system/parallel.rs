//! Work on all cores, with results in order and memory bounded.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use parking_lot::{Condvar, Mutex};

use super::hints::lower_priority;

/// How many pieces, for each core, may be started but not yet delivered.
const AHEAD: usize = 12;

pub fn cores() -> usize {
    static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// Runs a three-step pipeline on all cores, and stops at the first error.
///
/// `next` makes pieces, one thread at a time. `work` runs side by side. `deliver` gets the results one at a time, in
/// the order of their pieces. Each thread has a state `S` of its own, and those are returned. No thread is started
/// for a job of one piece.
pub fn in_order<S: Default + Send, I, O: Send, E: Send>(
    next: impl FnMut(&mut S) -> Result<Option<I>, E> + Send,
    work: impl Fn(&mut S, I) -> Result<O, E> + Sync,
    deliver: impl FnMut(O) -> Result<(), E> + Send,
) -> Result<Vec<S>, E> {
    let source = Mutex::new(Source { next, made: 0 });
    let sink = Mutex::new(deliver);
    let queue = Mutex::new(Queue { done: BTreeMap::new(), delivered: 0, delivering: false, stopped: false });
    let moved = Condvar::new();

    let run = |state: &mut S, started: &mut dyn FnMut(usize)| -> Result<(), E> {
        // After an error or a panic, the other threads must not wait for this one's piece.
        let stop = OnDrop(|| {
            queue.lock().stopped = true;
            moved.notify_all();
        });
        loop {
            let mut source = source.lock();
            let index = source.made;
            let mut waiting = queue.lock();
            moved.wait_while(&mut waiting, |queue| !queue.stopped && index >= queue.delivered + AHEAD * cores());
            if waiting.stopped {
                break;
            }
            drop(waiting);
            let Some(piece) = (source.next)(state)? else { break };
            source.made += 1;
            drop(source);
            started(index);

            let result = work(state, piece)?;
            let mut queue = queue.lock();
            queue.done.insert(index, result);
            while let Some(result) = queue.start_delivering() {
                parking_lot::MutexGuard::unlocked(&mut queue, || sink.lock()(result))?;
                queue.delivered += 1;
                queue.delivering = false;
                moved.notify_all();
            }
        }
        std::mem::forget(stop);
        Ok(())
    };
    let finish = |started: &mut dyn FnMut(usize)| {
        let mut state = S::default();
        run(&mut state, started).map(|()| state)
    };

    std::thread::scope(|scope| {
        let mut others = vec![];
        let mine = finish(&mut |index| {
            // The other threads start only once there is a second piece.
            if index == 1 {
                // One thread more than there are cores fills the waits for `next` and `deliver`.
                let helpers = if cores() > 1 { cores() } else { 0 };
                others.extend((0..helpers).map(|_| scope.spawn(|| finish(&mut |_| ()))));
            }
        });
        let others =
            others.into_iter().map(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        // Every thread is joined before the first error ends the collecting.
        others.collect::<Vec<_>>().into_iter().chain([mine]).collect()
    })
}

/// Does `work` on a thread that gives way to lookups. A thread cannot raise its priority again, so it is a new one.
pub fn in_background<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let lowly = || {
        lower_priority();
        work()
    };
    std::thread::scope(|scope| scope.spawn(lowly).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// What makes the pieces, and how many it has made.
struct Source<F> {
    next: F,
    made: usize,
}

/// The results that wait to be delivered, by their pieces' numbers.
struct Queue<O> {
    done: BTreeMap<usize, O>,
    delivered: usize,
    delivering: bool,
    stopped: bool,
}

impl<O> Queue<O> {
    /// Takes the next result for this thread to deliver, unless it is unfinished or another thread is delivering.
    fn start_delivering(&mut self) -> Option<O> {
        if self.delivering || self.stopped {
            return None;
        }
        let result = self.done.remove(&self.delivered)?;
        self.delivering = true;
        Some(result)
    }
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn squares(fail_at: u32) -> Result<Vec<u32>, u32> {
        let (mut pieces, mut results) = (0..1000, vec![]);
        in_order(
            |_: &mut ()| Ok(pieces.next()),
            |_, piece| if piece == fail_at { Err(piece) } else { Ok(piece * piece) },
            |result| {
                results.push(result);
                Ok(())
            },
        )?;
        Ok(results)
    }

    #[test]
    fn results_keep_their_order_and_an_error_stops_all() {
        assert_eq!(squares(1000), Ok((0..1000).map(|piece| piece * piece).collect()));
        assert_eq!(squares(500), Err(500));
    }
}
